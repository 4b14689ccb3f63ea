"""volumes.csv. Users edit it in spreadsheets, so added columns are kept and the rest verified."""

import math
import re
from collections.abc import Mapping
from pathlib import Path

from loss import REGIONS
from unet_kit.evaluation.scores import METRIC_TITLES
from unet_kit.utils.errors import wrap_file_errors
from unet_kit.utils.files import (
    list_directory,
    lock_directory,
    path_exists,
    read_csv,
    restore_names,
    write_csv,
)

type Row = dict[str, str]

NUMERIC_COLUMN = re.compile(f"(wt|tc|et)_(ml|confidence|{'|'.join(METRIC_TITLES)})|lesions")
REQUIRED_COLUMNS = {"note", "lesions"} | {
    f"{region.lower()}_{suffix}" for region in REGIONS for suffix in ("ml", "confidence")
}


def read_rows(directory: Path) -> dict[str, Row]:
    """Return the rows by patient name."""
    path = directory / "volumes.csv"
    if not path_exists(path):
        return {}
    mask_names = [mask.name.removesuffix(".nii.gz") for mask in list_directory(directory)]
    with wrap_file_errors(path, "Correct it, or move it so that the same command writes it anew."):
        rows = read_csv(path)
        if rows and not any(map(NUMERIC_COLUMN.fullmatch, rows[0])):
            raise KeyError("wt_ml")
        names = restore_names([row["patient"] for row in rows], mask_names)
        if len(set(names)) < len(names):
            raise ValueError(f"{max(names, key=names.count)} has two rows")
    return {name: row | {"patient": name} for name, row in zip(names, rows, strict=True)}


def update_row(directory: Path, name: str, values: Mapping[str, object]) -> None:
    """Replace our columns of a patient's row with `values`. Empty `values` mark it incomplete."""
    with lock_directory(directory, timeout=60):  # several commands may share the directory
        rows: dict[str, Mapping[str, object]] = dict(read_rows(directory))
        old_row = rows.get(name, {})
        cleared = {key: "" for key in old_row if key == "note" or NUMERIC_COLUMN.fullmatch(key)}
        if old_row or values:
            rows[name] = {**old_row, **cleared, **values}
        if rows:
            write_csv(directory / "volumes.csv", list(rows.values()))


def is_complete(row: Row) -> bool:
    try:
        numbers = [float(row[key]) for key in row if row[key] and NUMERIC_COLUMN.fullmatch(key)]
    except ValueError:
        return False
    has_values = REQUIRED_COLUMNS <= row.keys() and bool(row["wt_ml"] and row["lesions"])
    return has_values and all(map(math.isfinite, numbers))


def format_regions(row: Row, suffix: str, digits: int) -> dict[str, str]:
    """Format the columns <region>_<suffix> of a complete row, by region."""
    cells = {region: row.get(f"{region.lower()}_{suffix}") for region in REGIONS}
    return {region: f"{float(cell):.{digits}f}" if cell else "" for region, cell in cells.items()}
