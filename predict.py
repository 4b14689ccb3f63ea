"""Segment scans. Each patient gets a NIfTI mask, a picture for review, and a row of volumes.csv.

    python predict.py BraTS2021_00495 --out masks           # one patient, or a directory of them
    python predict.py --flair f.nii --t1 a.nii --t1c b.nii --t2 c.nii --out masks
    python predict.py scans --out masks --weights runs/*-regions/fold*/checkpoint.pt  # an ensemble

For research, never for diagnosis. Scans must be co-registered and skull-stripped.
After an interruption, the same command skips the patients that are done.
"""

import sys
from pathlib import Path

from unet_kit.utils import cli, logger
from unet_kit.utils.errors import UserError
lazy from unet_kit.api import outputs, volume_table
lazy from unet_kit.api.model import load
lazy from unet_kit.api.result import Result
lazy from unet_kit.scans import discovery, loading
lazy from unet_kit.scans.label_validation import LabelValidator
lazy from unet_kit.scans.naming import MODALITIES, Case
lazy from unet_kit.utils import devices, parallel, tables
lazy from unet_kit.visualization.overview import Tile, save_overview


def build_parser() -> cli.Parser:
    parser = cli.Parser(__doc__)
    add = parser.add_group("scans: directories, or one patient's files")
    add("directories", type=Path, nargs="*", help="each with one or more patients, at any depth")
    add("--flair", type=Path, metavar="FILE", help="the FLAIR, whose grid the mask gets")
    add("--t1", type=Path, metavar="FILE", help="the T1")
    add("--t1c", "--t1ce", type=Path, metavar="FILE", help="the contrast-enhanced T1")
    add("--t2", type=Path, metavar="FILE", help="the T2")
    add("--seg", type=Path, metavar="FILE", help="a ground-truth mask to score against")
    add("--name", help="the patient's, with --flair (default: from the file or directory names)")
    add("--labels", help=cli.LABELS_HELP)
    add("--force", action="store_true", help="segment scans that fail validation, and note that")

    add = parser.add_group("network")
    add("--weights", nargs="+", metavar="FILE|included", help="to average (default: included)")
    add("--device", help=cli.DEVICE_HELP)

    add = parser.add_group("output")
    add("--out", type=Path, required=True, help="the directory for masks, pictures and the table")
    add("--probabilities", action="store_true", help="also write the WT, TC and ET probabilities")
    add("--overwrite", action="store_true", help="replace existing results")
    return parser


def format_table(rows: list[volume_table.Row]) -> str:
    """Format rows of volumes.csv as Markdown, without the columns that are empty."""

    def get_columns(row: volume_table.Row, suffix: str, heading: str, digits: int) -> dict:
        cells = volume_table.format_regions(row, suffix, digits)
        return {f"{region} {heading}": cell for region, cell in cells.items()}

    table = [
        {
            "patient": row["patient"],
            **get_columns(row, "ml", "mL", 1),
            "lesions": row["lesions"],
            **get_columns(row, "dice", "Dice", 3),
            **get_columns(row, "confidence", "conf.", 2),
            "note": row["note"],
        }
        for row in rows
    ]
    columns = [column for column in table[0] if any(row[column] for row in table)]
    return tables.format_markdown([{column: row[column] for column in columns} for row in table])


def build_tiles(rows: list[volume_table.Row], directory: Path) -> list[Tile]:
    """Return the overview's tiles, lowest WT confidence first."""
    tiles = []
    for row in sorted(rows, key=lambda row: float(row["wt_confidence"] or 0)):
        volumes = filter(None, volume_table.format_regions(row, "ml", 1).values())
        lines = [row["patient"], f"{' / '.join(volumes)} mL"]
        if row["wt_confidence"]:
            confidence = filter(None, volume_table.format_regions(row, "confidence", 2).values())
            lines.append(f"confidence {' / '.join(confidence)}")
        picture_path = outputs.get_output_paths(row["patient"], directory).picture
        if picture_path.exists():
            tiles.append(Tile(picture_path, lines, row["note"]))
    return tiles


def main() -> None:
    args = build_parser().parse_args()
    files = {modality: path for modality in MODALITIES if (path := getattr(args, modality))}
    if bool(files) == bool(args.directories) or (args.name and not files):
        raise UserError("Pass either directories, or one patient's --flair, --t1, --t1c and --t2.")
    if files:
        cases = [discovery.build_case(files, args.labels, args.name)]
    else:
        cases = discovery.find_cases(args.directories, args.labels)

    device = devices.select_devices(args.device)[0]
    devices.configure_process(device)
    model = load(*args.weights or [], device=str(device))
    validator = LabelValidator(cases)
    existing_rows = volume_table.read_rows(args.out)

    def segment_if_needed(case: Case) -> Result | None:
        loading.require_sequences(case, allow_missing=True)
        provenance = outputs.get_provenance(case, model.digest)
        outputs.require_writable(case, args.out, provenance, args.overwrite)
        has_files = outputs.is_up_to_date(case, args.out, provenance, args.probabilities)
        has_row = volume_table.is_complete(existing_rows.get(case.name, {}))
        if has_files and has_row and not args.overwrite:
            return None
        return model.segment_case(case, provenance, validator, args.force)

    finished = []
    named_cases = [(case.name, case) for case in cases]
    with devices.configure_inference(device, len(cases)) as worker_count:
        for case, result in parallel.map_skipping_errors(
            segment_if_needed, named_cases, worker_count
        ):
            if result:
                result.save(args.out, args.probabilities, args.overwrite)
            logger.info(f"{case.name}: {f'written to {args.out}' if result else 'already done'}")
            finished.append(case.name)

    if finished:
        rows = volume_table.read_rows(args.out)
        rows = {name: row for name, row in rows.items() if volume_table.is_complete(row)}
        save_overview(build_tiles(list(rows.values()), args.out), args.out)
        print(format_table([rows[name] for name in finished]))
        print(f"\nSaved as {args.out / 'volumes.csv'}, with {args.out / 'overview.png'}")
    if len(finished) < len(cases):
        sys.exit(1)


if __name__ == "__main__":
    cli.run_command(main)
