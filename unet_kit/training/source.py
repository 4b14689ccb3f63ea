"""Copy the code into each run directory, so that the run stays usable after an edit."""

from pathlib import Path

import data
import unet_inception
from unet_kit.scans.sequence_order import MODEL_PATH
from unet_kit.utils.files import list_directory

ROOT = Path(unet_inception.__file__).parent


def read_source() -> dict[Path, bytes]:
    """Return the scripts and the kit by relative path. Call this at startup, before any edit."""
    scripts = list_directory(Path(data.__file__).parent)
    paths = [Path(unet_inception.__file__), *scripts, *ROOT.glob("unet_kit/**/*")]
    return {
        path.relative_to(ROOT): path.read_bytes()
        for path in paths
        if (path.suffix == ".py" or path == MODEL_PATH)
        and path.stem not in ("test_all", "conftest", "setup")
    }


def write_source(source: dict[Path, bytes], run_directory: Path) -> None:
    for relative_path, content in source.items():
        path = run_directory / "source" / relative_path
        path.parent.mkdir(parents=True, exist_ok=True)
        path.write_bytes(content)
