"""torchrun on several machines, simulated by two agents on the loopback interface."""

import socket
import subprocess
import sys

from tests.helpers import ROOT, TINY_FLAGS

# The first machine has nothing to train, and the second trains for longer than the exit barrier.
SCRIPT = """import sys, time
sys.path.insert(0, {root!r})
import train
run_training = train.train
train.train = lambda *args, **options: (time.sleep(6), run_training(*args, **options))
if train.ranks.os.environ["RANK"] == "0":
    select_share = train.ranks.select_share
    train.ranks.select_share = lambda runs: select_share(runs) and {{}}
train.cli.run_command(train.main)
"""


def test_first_machine_to_finish_does_not_stop_others(slices_directory, tmp_path):
    (tmp_path / "script.py").write_text(SCRIPT.format(root=str(ROOT)))
    with socket.socket() as listener:
        listener.bind(("127.0.0.1", 0))
        port = listener.getsockname()[1]
    torchrun = f"--nnodes 2 --master-addr 127.0.0.1 --master-port {port} --exit-barrier-timeout 1"
    flags = ["--model", "unet", "--fold", "all", "--data", slices_directory, *TINY_FLAGS]

    agents = []
    for rank in "01":
        command = [sys.executable, "-m", "torch.distributed.run", *torchrun.split()]
        agents.append(
            subprocess.Popen([*command, "--node-rank", rank, "script.py", *flags], cwd=tmp_path)
        )
    assert agents[0].wait() == 0
    assert (tmp_path / "runs/unet-structures/fold1/scores.csv").exists()  # the second machine's run
    assert agents[1].wait() == 0
