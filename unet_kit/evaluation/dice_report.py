"""Format and save the tables of evaluate.py."""

from pathlib import Path
from typing import NamedTuple

from unet_kit.evaluation.notes import format_subtitle, list_notes
from unet_kit.evaluation.scores import METRIC_TITLES, get_sample_unit
from unet_kit.evaluation.variants import Variant
from unet_kit.utils.tables import Bold, Table, save_tables

EMPTY_MASK_NOTE = (
    "Two empty masks score Dice 1 and HD95 0. One scores Dice 0, and the scan's diagonal as HD95."
)
BUFFER_NAMES = ("running_mean", "running_var", "num_batches_tracked")


class Summary(NamedTuple):
    """One variant on one region."""

    variant: str
    region: str
    sample_size: int  # patients or folds
    metrics: dict[str, tuple[float, float | None]]  # the mean and SD of each
    repeat_sd: float | None
    paper_dice: float | None


def count_parameters(variant: Variant) -> int | None:
    if not variant.runs:
        return None
    weights = variant.first_run.weights
    return sum(weights[name].numel() for name in weights if not name.endswith(BUFFER_NAMES))


def format_cell(summary: Summary, metric: str, column: list[Summary]) -> str:
    """Format mean ± SD, in bold if no rounded mean in `column` is better."""
    digits, select_best = (1, min) if metric == "hd95" else (3, max)
    mean, sd = summary.metrics[metric]
    text = f"{mean:.{digits}f}" if sd is None else f"{mean:.{digits}f} ± {sd:.{digits}f}"

    means = [round(other.metrics[metric][0], digits) for other in column]
    is_best = len(means) > 1 and round(mean, digits) == select_best(means)
    return Bold(text) if is_best else text


def build_table(
    summaries: list[Summary], metric: str, variants: dict[str, Variant], unit: str
) -> Table:
    """Build one row per variant, with one column per region."""
    summaries = [summary for summary in summaries if metric in summary.metrics]
    rows = []
    for name, variant in variants.items():
        cells = [summary for summary in summaries if summary.variant == name]
        if not cells:
            continue
        parameter_count = count_parameters(variant)
        row: dict[str, object] = {
            "variant": name,
            "parameters": f"{parameter_count:,}" if parameter_count else "",
            f"{unit}s": cells[0].sample_size,
        }
        for summary in cells:
            column = [other for other in summaries if other.region == summary.region]
            row[summary.region] = format_cell(summary, metric, column)

        if metric == "dice" and cells[0].repeat_sd is not None:
            row["SD between repeats"] = " / ".join(f"{cell.repeat_sd:.3f}" for cell in cells)
        if cells[0].paper_dice is not None:
            row["in the paper"] = " / ".join(f"{cell.paper_dice:.3f}" for cell in cells)
        rows.append(row)
    return rows


def build_csv_row(summary: Summary, variant: Variant, protocol: str, title: str) -> dict:
    def get_columns(*metrics: str) -> dict[str, object]:
        columns: dict[str, object] = {}
        for metric in metrics:
            if protocol == "volumes" or metric == "dice":
                columns[metric], columns[f"{metric}_sd"] = summary.metrics.get(metric, (None, None))
        return columns

    return {
        "variant": summary.variant,
        "region": summary.region,
        f"{get_sample_unit(protocol)}s": summary.sample_size,
        **get_columns("dice", "hd95", "sensitivity", "precision"),
        **({"in the paper": summary.paper_dice} if protocol == "paper" else {}),
        "table": title,
        **get_columns("lesion_dice"),
        "repeat_sd": summary.repeat_sd,
        "parameters": count_parameters(variant),
    }


def save_dice_report(
    root: Path, summaries: list[Summary], variants: dict[str, Variant], protocol: str
) -> str:
    """Save one table per metric, and return them as Markdown."""
    unit = get_sample_unit(protocol)
    subtitle = format_subtitle(variants, protocol)
    tables = {}
    for metric, title in METRIC_TITLES.items():
        if table := build_table(summaries, metric, variants, unit):
            tables[f"{title} {subtitle}"] = table
    rows = [
        build_csv_row(summary, variants[summary.variant], protocol, f"Dice {subtitle}")
        for summary in summaries
    ]
    legend = f"Mean ± SD over {unit}s, with any repeats averaged first. The best mean is bold."
    notes = [*list_notes(variants), legend, EMPTY_MASK_NOTE]
    return save_tables(root / f"dice-{protocol}", tables, notes, rows)
