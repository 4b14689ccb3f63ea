"""The direction of imports, and their side effects."""

import ast
import subprocess
import sys
from graphlib import TopologicalSorter

import pytest

from tests.helpers import ROOT

LAYERS = [  # each may import only from itself and from earlier ones
    ["unet_kit.utils"],
    ["unet_kit.dataset"],
    ["unet_inception", "loss", "data", "phantom"],
    ["unet_kit.fast"],
    ["unet_kit.scans"],
    ["unet_kit.inference"],
    ["unet_kit.evaluation"],
    ["unet_kit.visualization"],
    ["unet_kit.training"],
    ["unet_kit.api"],
    ["train", "evaluate", "stats", "convert", "predict", "figures", "unet_kit"],
]
MODULE_PATHS = {
    ".".join(path.relative_to(ROOT).with_suffix("").parts).removesuffix(".__init__"): path
    for path in [*ROOT.glob("*.py"), *ROOT.glob("unet_kit/**/*.py")]
    if path.stem not in ("test_all", "conftest", "setup")
}


def get_layer(module):
    package = ".".join(module.split(".")[:2]).removesuffix(".__main__")
    return next(index for index, packages in enumerate(LAYERS) if package in packages)


def list_imports(module):
    names = set()
    for node in ast.walk(ast.parse(MODULE_PATHS[module].read_text("utf-8"))):
        if isinstance(node, ast.Import):
            names |= {alias.name for alias in node.names}
        if isinstance(node, ast.ImportFrom):
            names |= {node.module, *(f"{node.module}.{alias.name}" for alias in node.names)}
    return names


def test_imports_follow_layers_without_cycles():
    graph = {module: list_imports(module) & set(MODULE_PATHS) for module in MODULE_PATHS}
    assert "unet_kit.fast.winograd" in graph["unet_kit.fast.convolutions"]
    assert not [(a, b) for a in graph for b in graph[a] if get_layer(b) > get_layer(a)]
    TopologicalSorter(graph).prepare()  # raises CycleError
    packages = {name.split(".")[0] for name in list_imports("unet_inception")}
    assert packages == {"collections", "torch"}


def run_python(code):
    process = subprocess.run([sys.executable, "-c", code], cwd=ROOT, capture_output=True, text=True)
    assert process.returncode == 0, process.stderr
    return process.stdout + process.stderr


@pytest.mark.parametrize("script", ["convert", "predict", "figures"])
def test_help_imports_neither_torch_nor_numpy(script):
    code = f"""import atexit, sys, {script}
atexit.register(lambda: print({{"torch", "numpy"}} & set(sys.modules)))
sys.argv[1:] = ["--help"]
{script}.main()"""
    assert run_python(code).endswith("set()\n")


def test_conversion_does_not_import_torch():
    code = "import sys, unet_kit.scans.conversion; print('torch' in sys.modules)"
    assert run_python(code) == "False\n"


def test_importing_and_loading_leave_process_unchanged():
    state = """(list(sys.path), dict(os.environ), signal.getsignal(signal.SIGTERM),
        torch.get_rng_state().tolist(), torch.get_num_threads(), torch.is_grad_enabled(),
        torch.backends.cudnn.benchmark)"""
    code = f"""import os, signal, sys, torch
expected = {state}
import unet_kit, unet_kit.utils.devices
unet_kit.utils.devices.configure_process = None
unet_kit.load()
assert expected == {state}"""
    assert run_python(code) == ""


def test_missing_extra_is_one_line(run_script, monkeypatch):
    monkeypatch.setitem(sys.modules, "nibabel", None)
    stderr = run_script("convert", "in", "out").stderr
    assert stderr == "error: The `nifti` extra is required: pip install nibabel\n"
