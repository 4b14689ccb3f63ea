"""The docs' snippets and commands, run as a reader would."""

import re
import shlex
import subprocess
import sys

import loss
import train
import unet_inception
from tests.helpers import (
    ROOT,
    SUFFIXES_2023,
    format_names,
    make_small_patient,
    requires_nifti,
    requires_plots,
    write_example_patient,
    write_patient,
)
from unet_inception import MODELS

TINY_FLAGS = "--epochs 1 --batch-size 8 --folds 3 --device cpu".split()


def read_blocks(page, language):
    return re.findall(rf"```{language}\n(.*?)```", (ROOT / page).read_text("utf-8"), re.S)


def run_interactively(snippets, directory):
    """Paste snippets into the interactive interpreter, which needs blank lines after blocks."""
    setup = f"import sys; sys.path.insert(0, {str(ROOT)!r}); sys.ps1 = sys.ps2 = ''"
    command = [sys.executable, "-i", "-c", setup]
    text = "\n".join(snippets) + "\n"
    process = subprocess.run(command, input=text, cwd=directory, capture_output=True, text=True)
    assert process.stderr.strip() == ""
    return process.stdout


def run_commands(blocks, run_script):
    """Run the `python` commands of shell blocks in order, with tiny training runs."""
    outputs = []
    for line in "".join(blocks).splitlines():
        words = shlex.split(line.split("&& ")[-1], comments=True)
        if words[0] != "python":
            continue
        if words[1] == "train.py":
            words += TINY_FLAGS
            words += ["--minutes", "0.002"] if "--minutes" in words else []
            words += [] if "--init" in words else ["--width", "2"]
        outputs.append(run_script(words[1].removesuffix(".py"), *words[2:]).assert_success().stdout)
    return "".join(outputs)


def read_file_edit(module):
    """Return the tutorial's snippet for a module's file."""
    prefix = f"# In {module.__name__}.py"
    (snippet,) = [x for x in read_blocks("docs/tutorial.md", "python") if x.startswith(prefix)]
    return snippet


def write_cohort(root):
    for seed in range(3):
        names = format_names("{}.nii", SUFFIXES_2023)
        write_patient(root / f"p{seed}", names, (1, 2, 3), make_small_patient(seed))


def test_tutorial_snippets(tmp_path):
    snippets = [x for x in read_blocks("docs/tutorial.md", "python") if not x.startswith("# In ")]
    stdout = run_interactively(snippets, tmp_path)
    by_patient, by_fold = map(int, re.search(r"(\d+)% by patient, (\d+)% by fold", stdout).groups())
    assert by_patient > 30 and 3 <= by_fold <= 7
    assert "18.1 M parameters, 8.4 GFLOP" in stdout
    assert len(stdout.splitlines()) < 40


def test_tutorial_ablation(run_script, slices_directory, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    (tmp_path / "slices").symlink_to(slices_directory)
    baseline, tversky, recipes = [
        x for x in read_blocks("docs/tutorial.md", "sh") if "ablation" in x
    ]
    run_commands([baseline], run_script)

    with monkeypatch.context() as patch:
        namespace = dict(vars(loss))
        exec(read_file_edit(loss), namespace)
        patch.setattr(loss, "log_dice_loss", namespace["log_dice_loss"])
        assert "tversky differs from baseline: code (loss)." in run_commands([tversky], run_script)

    monkeypatch.setattr(train, "RECIPES", dict(train.RECIPES))
    exec(read_file_edit(train), dict(vars(train)))
    stdout = run_commands([recipes], run_script)
    assert "code (schedule)" in stdout and "code (batch)" in stdout
    latex = (tmp_path / "runs-ablation/dice-volumes.tex").read_text()
    assert all(f"{name} &" in latex for name in ("baseline", "tversky", "linear", "transposed"))


@requires_nifti
def test_python_page_snippets(tmp_path):
    write_example_patient(tmp_path)
    stdout = run_interactively(read_blocks("docs/python.md", "python"), tmp_path)
    assert "torch.Size([1, 3, 128, 128])" in stdout
    assert (tmp_path / "masks/BraTS2021_00495.png").exists()


@requires_nifti
@requires_plots
def test_readme_commands(run_script, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    write_cohort(tmp_path / "BRATS_DIRECTORY")
    write_patient(tmp_path / "PATIENT_DIRECTORY")
    stdout = run_commands(read_blocks("README.md", "sh"), run_script)
    assert "(synthetic data" in stdout and "Dice on real data" in stdout
    for path in ["runs-quick/dice-volumes.md", "runs-paper/ttest-volumes.tex", "masks/volumes.csv"]:
        assert (tmp_path / path).exists()


@requires_nifti
@requires_plots
def test_study_commands(run_script, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    monkeypatch.setitem(MODELS, "residual", None)
    exec(read_file_edit(unet_inception), dict(vars(unet_inception)))
    write_cohort(tmp_path / "BRATS_DIRECTORY")
    (tmp_path / "THEIR_MASKS").mkdir()
    for seed in range(3):
        mask = (tmp_path / f"BRATS_DIRECTORY/p{seed}/seg.nii").read_bytes()
        (tmp_path / f"THEIR_MASKS/p{seed}.nii").write_bytes(mask)
    stdout = run_commands(read_blocks("docs/study.md", "sh"), run_script)
    assert "SD between repeats" in stdout and "| residual-regions |" in stdout
    latex = (tmp_path / "runs-mine/dice-volumes.tex").read_text()
    assert "residual-regions" in latex and "baseline" in latex
