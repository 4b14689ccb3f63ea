"""Argument parsing, logging setup and error reporting for the commands."""

import argparse
import logging
import re
import signal
import sys
from collections.abc import Callable
from typing import NoReturn

from unet_kit.utils import logger
from unet_kit.utils.errors import UserError

DATA_HELP = "the output directory of convert.py (default: slices if it exists, else phantoms)"
DEVICE_HELP = "cpu, mps, cuda or cuda:N (default: CUDA, else MPS, else the CPU)"
LABELS_HELP = "the label map, if file names do not imply it, as in 1=core,2=oedema,4=enhancing"

# Torch has an exception class for this on CUDA only. Elsewhere it raises a RuntimeError.
OUT_OF_MEMORY_PATTERN = "out of memory|allocate memory|enough memory"


def run_command(main: Callable[[], object]) -> None:
    """Run a script's `main` with logging to stderr. Print a UserError as one line, and exit."""
    sys.stdout.reconfigure(encoding="utf-8", errors="backslashreplace")  # type: ignore[union-attr]
    logger.handlers = [logging.StreamHandler()]
    logger.setLevel(logging.INFO)
    # Handle a job scheduler's SIGTERM like Ctrl-C.
    signal.signal(signal.SIGTERM, signal.default_int_handler)
    try:
        main()
    except (UserError, OSError) as error:
        logger.error("error: " + " ".join(str(error).splitlines()))
        sys.exit(1)
    except (MemoryError, RuntimeError) as error:
        if isinstance(error, RuntimeError) and not re.search(OUT_OF_MEMORY_PATTERN, str(error)):
            raise
        logger.error("error: out of memory. Close other programs or lower --batch-size or --width.")
        sys.exit(1)
    except KeyboardInterrupt:
        logger.error("Interrupted. Run the same command to resume.")
        sys.exit(130)


class HelpFormatter(argparse.RawDescriptionHelpFormatter):
    """Appends the default to the help text of each argument that has one."""

    def _get_help_string(self, action: argparse.Action) -> str:
        has_default = action.default is not None and action.nargs != 0
        return f"{action.help}" + (" (default: %(default)s)" if has_default else "")


class Parser(argparse.ArgumentParser):
    """Takes its summary and examples from the first two paragraphs of a script's docstring."""

    def __init__(self, docstring: str) -> None:
        summary, examples = docstring.split("\n\n")[:2]
        epilog = f"examples:\n{examples}"
        super().__init__(description=summary, epilog=epilog, formatter_class=HelpFormatter)

    def add_group(self, title: str) -> Callable[..., argparse.Action]:
        """Add an argument group, and return its `add_argument`."""
        return self.add_argument_group(title).add_argument

    def error(self, message: str) -> NoReturn:
        raise UserError(f"{message}. See --help.")
