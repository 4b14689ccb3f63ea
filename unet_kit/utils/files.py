"""Atomic writes, directory locks and CSV files."""

import csv
import glob
import hashlib
import io
import os
import re
import secrets
import sqlite3
import time
import unicodedata
from collections import defaultdict
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import closing, contextmanager, suppress
from pathlib import Path
from typing import BinaryIO

from unet_kit.utils import logger
from unet_kit.utils.errors import UserError

LOCK_NAME = ".lock"
STALE_SECONDS = 600  # a temporary file this old was left by a killed process
FORMULA_PREFIXES = tuple("=+-@'\t\r")  # a spreadsheet evaluates a cell that starts with these


def path_exists(path: Path) -> bool:
    """Unlike Path.exists, raise a PermissionError, and count a broken link as present."""
    try:
        path.lstat()
    except FileNotFoundError, NotADirectoryError:
        return False
    return True


def list_directory(directory: Path) -> list[Path]:
    """Return the sorted entries that are not hidden. Unlike Path.glob, raise a PermissionError."""
    try:
        return sorted(path for path in directory.iterdir() if not path.name.startswith("."))
    except FileNotFoundError, NotADirectoryError:
        return []


def resolve_child(directory: Path, name: str) -> Path:
    """Return the entry of `directory` for --name, which must be a plain file name."""
    if not re.fullmatch(r"[^./\\][^/\\]*", name):
        raise UserError(f"--name {name} is not a plain file name. Remove slashes and leading dots.")
    return directory / name


@contextmanager
def atomic_write(path: Path) -> Iterator[BinaryIO]:
    """Write a temporary file and rename it, so that `path` is never partly written."""
    path.parent.mkdir(parents=True, exist_ok=True)
    for other_path in path.parent.glob(f".{glob.escape(path.name)}.*.part"):
        with suppress(FileNotFoundError):  # a concurrent writer has just renamed it
            if time.time() - other_path.stat().st_mtime > STALE_SECONDS:
                other_path.unlink()
    temporary_path = path.with_name(f".{path.name}.{secrets.token_hex(4)}.part")
    try:
        with open(temporary_path, "wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        os.replace(temporary_path, path)
    except OSError as error:
        hint = "Check the free disk space and the permissions."
        raise UserError(f"Cannot write {path}: {error.strerror}. {hint}") from error
    finally:
        temporary_path.unlink(missing_ok=True)


@contextmanager
def lock_directory(directory: Path, timeout: float = 0) -> Iterator[None]:
    """Hold an exclusive lock on `directory`, waiting up to `timeout` seconds for it.

    SQLite is the standard library's only portable file lock. The operating system releases it when
    the process ends, so the empty file that remains blocks nothing.
    """
    directory.mkdir(parents=True, exist_ok=True)
    (directory / LOCK_NAME).touch()
    with closing(sqlite3.connect(directory / LOCK_NAME, timeout=timeout)) as connection:
        try:
            connection.execute("PRAGMA journal_mode = OFF")
            connection.execute("BEGIN EXCLUSIVE")
        except sqlite3.OperationalError as error:
            if "locked" in str(error):
                hint = "Wait, or use another directory."
                raise UserError(f"{directory} is in use by another command. {hint}") from error
            logger.warning(f"{directory}: no file locking here, so run one command at a time")
        yield


def escape_file_name(name: str) -> str:
    """Escape the bytes of a file name that are not UTF-8, as in \\xe9."""
    return os.fsencode(name).decode("utf-8", "backslashreplace")


def compute_digest(*parts: bytes) -> str:
    """Return the first 16 hex digits of the SHA-256 of the concatenated parts."""
    return hashlib.sha256(b"".join(parts)).hexdigest()[:16]


def write_text(path: Path, text: str) -> None:
    with atomic_write(path) as file:
        file.write(text.encode("utf-8", "backslashreplace"))


def escape_formula(value: object) -> object:
    is_formula = isinstance(value, str) and value.startswith(FORMULA_PREFIXES)
    return f"'{value}" if is_formula else value


def write_csv(path: Path, rows: Sequence[Mapping[str, object]]) -> None:
    """Write None as an empty cell, and prefix formula-like text with ', which read_csv removes."""
    columns = dict.fromkeys(column for row in rows for column in row)
    buffer = io.StringIO()
    writer = csv.writer(buffer, lineterminator="\n")
    writer.writerow(columns)
    for row in rows:
        writer.writerow(escape_formula(row.get(column)) for column in columns)
    write_text(path, buffer.getvalue())


def read_csv(path: Path) -> list[dict[str, str]]:
    with open(path, encoding="utf-8-sig", newline="") as file:
        header, *lines = [line for line in csv.reader(file) if "".join(line).strip()] or [[]]
    if len(header) == 1:
        raise ValueError("its first line is not comma-separated (saved with decimal commas?)")
    if any(len(line) != len(header) for line in lines):
        raise ValueError("a row is truncated, or has decimal commas")
    unescaped = [[cell.removeprefix("'") for cell in line] for line in lines]
    return [dict(zip(header, line, strict=True)) for line in unescaped]


def restore_names(cells: list[str], names: Collection[str]) -> list[str]:
    """Undo a spreadsheet's changes to known names, such as 001 to 1, where that is unambiguous."""

    def normalise_name(name: str) -> str:
        name = unicodedata.normalize("NFC", name).strip().lower()
        return re.sub(r"^0*(\d+?)(\.0+)?$", r"\1", name)

    known = set(names)
    candidates = defaultdict(list)
    for name in known - set(cells):
        candidates[normalise_name(name)].append(name)
    matches = [[] if cell in known else candidates[normalise_name(cell)] for cell in cells]
    return [
        match[0] if len(match) == 1 else cell for cell, match in zip(cells, matches, strict=True)
    ]
