"""The conversion manifest, and the metadata inside each archive.

An archive whose scans are missing or rejected is withdrawn by renaming it. So it stays out of
training wherever it is copied, and nothing is deleted.
"""

import json
import zipfile
from dataclasses import asdict, dataclass, field
from pathlib import Path

import numpy as np

from unet_kit.utils import logger
from unet_kit.utils.errors import UserError, format_truncated_list, wrap_file_errors
from unet_kit.utils.files import compute_digest, path_exists, write_text

MANIFEST_NAME = "conversions.json"
FORMAT_2_NAME = ".conversions.json"
COMMENT_PREFIX = b"unet-inception "  # of the ZIP comment in each archive that convert.py writes


@dataclass
class Manifest:
    unfinished: list[str] = field(default_factory=list)  # roots whose conversion was interrupted
    origins: dict[str, str] = field(default_factory=dict)  # archive name -> its scan directory
    withdrawn: list[str] = field(default_factory=list)  # format 2 listed them instead of renaming

    def save(self, directory: Path) -> None:
        write_text(directory / MANIFEST_NAME, json.dumps(asdict(self), indent=1))
        (directory / FORMAT_2_NAME).unlink(missing_ok=True)


def read_manifest(directory: Path) -> Manifest:
    for path in filter(path_exists, [directory / MANIFEST_NAME, directory / FORMAT_2_NAME]):
        with wrap_file_errors(path, "Delete it, and run convert.py again."):
            return Manifest(**json.loads(path.read_bytes()))
    return Manifest()


def read_comment(path: Path) -> bytes | None:
    """Return an archive's ZIP comment, or None if the archive is missing or truncated."""
    if not zipfile.is_zipfile(path):
        return None
    with zipfile.ZipFile(path) as archive:
        return archive.comment


def is_external_archive(path: Path) -> bool:
    """Return whether a program other than convert.py wrote the archive."""
    comment = read_comment(path)
    return comment is not None and not comment.startswith(COMMENT_PREFIX)


def read_text_field(path: Path, key: str) -> str:
    if not zipfile.is_zipfile(path):
        return ""
    with wrap_file_errors(path, "Convert this patient again."), np.load(path) as archive:
        return str(archive.get(key, ""))


def start_conversion(directory: Path, root: Path) -> None:
    manifest = read_manifest(directory)
    manifest.unfinished.append(str(root))
    manifest.save(directory)


def finish_conversion(
    directory: Path, root: Path, converted: dict[str, str], attempted: set[str], protected: set[str]
) -> None:
    """Record the `converted` archives' origins, and withdraw the others that came from `root`."""
    manifest = read_manifest(directory)
    origins = dict.fromkeys(attempted, str(root)) | manifest.origins
    from_root = {name for name, origin in origins.items() if Path(origin).is_relative_to(root)}
    for name in sorted((from_root - protected | set(manifest.withdrawn)) - set(converted)):
        path = directory / name
        if path_exists(path) and not is_external_archive(path):
            new_path = path.rename(f"{path}.{compute_digest(path.read_bytes())}.withdrawn")
            reason = "as its scans are missing or rejected"
            logger.warning(f"{path}: withdrawn from training, {reason}. It is now {new_path.name}")

    # A root that no longer exists could never be finished.
    pending = [path for path in map(Path, manifest.unfinished) if path.exists()]
    unfinished = [str(path) for path in pending if not path.is_relative_to(root)]
    Manifest(unfinished, manifest.origins | converted).save(directory)

    if others := sorted({path.name for path in directory.glob("*.npz")} - set(converted)):
        logger.info(f"Also trained on, from other sources: {format_truncated_list(others, 20)}")


def exclude_withdrawn(directory: Path, paths: list[Path]) -> list[Path]:
    manifest = read_manifest(directory)
    if manifest.unfinished:
        hint = f"Run convert.py on {manifest.unfinished[0]} again."
        raise UserError(f"The last conversion into {directory} did not finish. {hint}")
    included_paths = []
    for path in paths:
        is_listed = path.name in manifest.withdrawn and not is_external_archive(path)
        if is_listed or path.suffix == ".withdrawn":
            logger.warning(f"{path}: excluded, as its scans were missing or rejected")
            continue
        if path.suffix.lower() == ".npz" and (failures := read_text_field(path, "doubt")):
            logger.warning(f"{path}: converted with --force, although {failures}")
        included_paths.append(path)
    return included_paths
