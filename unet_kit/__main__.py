"""The installed command: `unet-inception train ...` runs train.py, and so on."""

import runpy
import sys
from pathlib import Path

import loss

COMMANDS = ("convert", "train", "evaluate", "stats", "figures", "predict")


def main() -> None:
    if len(sys.argv) < 2 or sys.argv[1] not in COMMANDS:
        print(f"usage: unet-inception {{{','.join(COMMANDS)}}} [--help]")
        sys.exit(0 if sys.argv[1:] in (["-h"], ["--help"]) else 2)
    script = Path(loss.__file__).with_name(f"{sys.argv.pop(1)}.py")
    runpy.run_path(str(script), run_name="__main__")


if __name__ == "__main__":
    main()
