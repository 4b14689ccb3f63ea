"""Convert a directory of labelled scans into the slices that train.py reads: one .npz per patient.

    python convert.py MICCAI_BraTS_2018_Data_Training slices
    python convert.py Task01_BrainTumour slices

Scans are validated, reoriented and given the paper's labels. Cropping and intensity normalisation
are left to data.py.
"""

import sys
from pathlib import Path

from unet_kit.utils import cli
from unet_kit.utils.errors import UserError
lazy from unet_kit.dataset.subject_table import assign_subjects
lazy from unet_kit.scans import conversion, discovery


def main() -> None:
    parser = cli.Parser(__doc__)
    add = parser.add_group("directories")
    add("scans", type=Path, help="contains the patients, at any depth")
    add("slices", type=Path, help="for the output; only new or changed patients are converted")
    add = parser.add_group("interpretation")
    add("--labels", help=cli.LABELS_HELP)
    add("--subjects", type=Path, metavar="FILE", help="a CSV file with columns patient and subject")
    add("--force", action="store_true", help="convert scans that fail validation, and record that")
    args = parser.parse_args()

    cases = discovery.find_cases([args.scans], args.labels)
    valid_cases = [case for case in cases if not case.error]
    inferred = {case.name: case.subject for case in valid_cases}
    subjects = assign_subjects(inferred, args.subjects, args.slices)
    for case in valid_cases:
        case.subject = subjects[case.name]

    outcomes = conversion.convert_cases(cases, args.scans, args.slices, args.force)
    summary = "; ".join(f"{count} {outcome}" for outcome, count in outcomes.items())
    print(f"{args.slices}: {summary}")

    if set(outcomes) == {conversion.UNLABELLED}:
        hint = "Convert a training set, and pass this one to predict.py."
        raise UserError(f"No patient in {args.scans} has a mask. {hint}")
    if outcomes[conversion.SKIPPED]:
        sys.exit(1)


if __name__ == "__main__":
    cli.run_command(main)
