"""UserError, and helpers for its messages."""

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec
from pathlib import Path


class UserError(Exception):
    """Invalid input. The message names the file, the reason and the remedy."""


@contextmanager
def wrap_file_errors(path: Path, hint: str) -> Iterator[None]:
    """Report a failure to read `path` as a UserError. Wrap only the reading and parsing."""
    try:
        yield
    except UserError, MemoryError, ImportError:
        raise
    except Exception as error:  # the parsers raise many types for a corrupt file
        reason = str(error).split(". ")[0].rstrip(".")
        if isinstance(error, KeyError):
            reason = f"{reason} is missing"
        raise UserError(f"Cannot read {path}: {reason}. {hint}") from error


def require_extra(extra: str, package: str) -> None:
    if find_spec(package) is None:
        raise UserError(f"The `{extra}` extra is required: pip install {package}")


def require_type(name: str, value: object, types: tuple[type, ...], description: str) -> None:
    """Validate an argument of the Python API."""
    if not isinstance(value, types):
        raise UserError(f"`{name}` must be {description}, but its type is {type(value).__name__}.")


def format_truncated_list(items: Iterable[object], limit: int = 6) -> str:
    names = [str(item) for item in items]
    suffix = f" and {len(names) - limit} more" if len(names) > limit else ""
    return ", ".join(names[:limit]) + suffix
