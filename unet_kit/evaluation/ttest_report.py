"""The results of stats.py's t-tests, and their two tables."""

from pathlib import Path
from typing import Any, NamedTuple

from unet_kit.evaluation.notes import format_subtitle, list_notes
from unet_kit.evaluation.scores import Score
from unet_kit.evaluation.variants import Variant
from unet_kit.utils.errors import UserError
from unet_kit.utils.tables import save_tables

ALPHA = 0.05
LEGEND = f"B - A is the difference in Dice. * marks p < {ALPHA}. n/a: one sample, or no variance."
PAIRING_NOTE = (
    "The paired test is over fold means, with repeats averaged, since the patients of a fold share "
    "one trained network. Two sets of external masks are paired by patient."
)
ONE_FOLD_NOTE = (
    "A comparison on one fold has no p-value or interval, since one training per variant cannot "
    "show the variance between trainings. Train with --fold all."
)


class TTestResult(NamedTuple):
    n: int  # the sample size
    difference: float  # B - A
    low: float | None = None  # the 95% confidence interval
    high: float | None = None
    p: float | None = None


class Comparison(NamedTuple):
    a: str
    b: str
    region: str
    student: TTestResult | None
    paired: TTestResult
    subject_count: int
    paper_p: str  # empty if the paper has no such comparison


def select_shared_scores(a: Variant, b: Variant, region: str) -> list[list[Score]]:
    """Return both variants' scores for the patients and folds that they have in common."""
    # External masks take each patient's fold from the trained variant.
    folds = {
        score.patient: score.fold for variant in (a, b) if variant.runs for score in variant.scores
    }
    sides = [
        [
            score if variant.runs else score._replace(fold=folds.get(score.patient))
            for score in variant.scores
            if score.region == region
        ]
        for variant in (a, b)
    ]
    a_keys, b_keys = [{(score.patient, score.fold) for score in side} for side in sides]
    shared = a_keys & b_keys
    return [[score for score in side if (score.patient, score.fold) in shared] for side in sides]


def format_p_value(p: float | None) -> str:
    if p is None:
        return "n/a"
    text = "<0.001" if p < 0.001 else f"{p:.3f}"
    return f"{text} *" if p < ALPHA else text


def format_row(values: dict[str, Any], protocol: str) -> dict[str, object]:
    """Format a CSV row for Markdown and LaTeX."""
    row: dict[str, object] = {}
    for column, value in values.items():
        if column == "B - A":
            row[column] = f"{value:+.3f}"
        elif column == "low":
            row["95% CI"] = "n/a" if value is None else f"{value:+.3f} to {values['high']:+.3f}"
        elif column in ("p", "p (Holm)"):
            row[column] = format_p_value(value)
        elif column != "high" and (column != "p in the paper" or protocol == "paper"):
            row[column] = value
    return row


def save_ttest_report(
    stem: Path,
    comparisons: list[Comparison],
    adjusted_p_values: list[float | None],
    variants: dict[str, Variant],
    protocol: str,
    has_paper_column: bool,
) -> str:
    """Save both tables as ttest-<stem> and paired-<stem>, and return them as Markdown."""
    notes = list_notes(variants, baseline=comparisons[0].a if comparisons else None)
    if not comparisons:
        reason = f"No two comparable variants in {stem.parent} share a scored patient"
        raise UserError(f"{reason}. Train more, or use --baseline. {' '.join(notes)}")
    if any(comparison.paired.n == 1 for comparison in comparisons):
        notes.append(ONE_FOLD_NOTE)

    student_rows: list[dict[str, Any]] = []
    paired_rows: list[dict[str, Any]] = []
    for comparison, adjusted_p in zip(comparisons, adjusted_p_values, strict=True):
        key = {"A": comparison.a, "B": comparison.b, "region": comparison.region}
        _, difference, low, high, p = comparison.paired
        result = {"B - A": difference, "low": low, "high": high, "p": p, "p (Holm)": adjusted_p}
        paired_rows.append({**key, "patients": comparison.subject_count, **result})
        if test := comparison.student:
            student_rows.append({**key, "folds": test.n, "B - A": test.difference, "p": test.p})
            if has_paper_column:
                student_rows[-1]["p in the paper"] = comparison.paper_p

    texts = []
    for prefix, test_name, rows, test_notes in [
        ("ttest", "Student's t-test over fold means", student_rows, [LEGEND]),
        ("paired", "Paired t-test", paired_rows, [PAIRING_NOTE, LEGEND]),
    ]:
        title = f"{test_name}, {format_subtitle(variants, protocol)}"
        table = [format_row(row, protocol) for row in rows]
        values = [row | {"table": title} for row in rows]
        if rows:
            path = stem.with_name(f"{prefix}-{stem.name}")
            texts.append(save_tables(path, {title: table}, notes + test_notes, values))
    return "\n".join(texts)
