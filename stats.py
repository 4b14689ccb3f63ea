"""Test whether one variant is better: the paper's t-tests (§2.5, Table 1), and a paired t-test.

    python stats.py                         # the paper's four comparisons
    python stats.py --protocol paper        # the paper's protocol, which includes training data
    python stats.py --baseline baseline     # every other variant against this one
    python stats.py --compare runs/inception-regions runs-wide/unet-regions     # any two

A p-value is the probability of a difference at least this large if the two were equally good. It
says nothing about the size of the difference, which the confidence interval does. A large p-value
does not show that the two are equal.
"""

import math
from itertools import combinations
from pathlib import Path

import numpy as np
from scipy import special

from loss import REGIONS
from unet_kit.evaluation import ttest_report
from unet_kit.evaluation.scores import PROTOCOL_HELP, PROTOCOLS, Score, compute_means
from unet_kit.evaluation.ttest_report import ALPHA, Comparison, TTestResult
from unet_kit.evaluation.variants import Variant, load_all_variants, load_variant_pair
from unet_kit.utils import cli
from unet_kit.utils.errors import UserError

PAPER_P_VALUES = {  # Table 1, for WT, TC and ET
    ("unet-structures", "inception-structures"): ("<0.001", "<0.001", "<0.001"),
    ("unet-regions", "inception-regions"): ("<0.001", "0.001", "0.002"),
    ("unet-structures", "unet-regions"): ("0.307", "0.284", "0.098"),
    ("inception-structures", "inception-regions"): ("0.007", "0.597", "0.402"),
}


def run_t_test(
    n: int, difference: float, standard_error: float, degrees_of_freedom: int
) -> TTestResult:
    """A two-tailed test of t = difference / standard_error."""
    # stdtr is the CDF of the t distribution, and stdtrit is its inverse.
    margin = float(special.stdtrit(degrees_of_freedom, 1 - ALPHA / 2)) * standard_error
    if standard_error > 1e-12:
        t = difference / standard_error
        p: float | None = float(2 * special.stdtr(degrees_of_freedom, -abs(t)))
    else:  # with no variance, t is undefined
        p = 1.0 if abs(difference) < 1e-12 else None
    return TTestResult(n, difference, difference - margin, difference + margin, p)


def student(a: np.ndarray, b: np.ndarray) -> TTestResult:
    """The paper's test: two samples of n fold means, with equal variance.

    It treats the samples as independent. They are not: both were scored on the same patients.
    """
    n = len(a)
    difference = float(b.mean() - a.mean())
    if n == 1:
        return TTestResult(n, difference)
    standard_error = math.sqrt((a.var(ddof=1) + b.var(ddof=1)) / n)
    return run_t_test(n, difference, standard_error, degrees_of_freedom=2 * n - 2)


def paired(a: np.ndarray, b: np.ndarray) -> TTestResult:
    """Test the differences b - a, which cancel the large variance between patients.

    The pairs must be independent. A fold's patients are not, since they share one trained network
    and its seed. So `compare_variants` pairs the fold means, which include the seed variance.
    """
    n = len(a)
    differences = b - a
    if n == 1:
        return TTestResult(n, float(differences[0]))
    standard_error = float(differences.std(ddof=1)) / math.sqrt(n)
    return run_t_test(n, float(differences.mean()), standard_error, degrees_of_freedom=n - 1)


def holm(p_values: list[float | None]) -> list[float | None]:
    """Holm's correction for multiple comparisons, each of which risks a false positive.

    Multiply the smallest of m p-values by m, the next by m - 1, and so on, preserving their order.
    """
    ranked = sorted((p, index) for index, p in enumerate(p_values) if p is not None)
    adjusted = list(p_values)
    running_max = 0.0
    for rank, (p, index) in enumerate(ranked):
        running_max = max(running_max, p * (len(ranked) - rank))
        adjusted[index] = min(running_max, 1.0)
    return adjusted


def list_pairs(variants: dict[str, Variant]) -> list[tuple[str, str]]:
    """List the pairs that differ only in the network, only in the target, or only in the name."""
    factors = {}
    for name, variant in variants.items():
        if variant.runs:
            config = variant.first_run.settings
            rest_of_name = name.replace(f"{config.model}-{config.target}", "")
            factors[name] = config.model, config.target, rest_of_name

    # The paper's order: the U-Net is the first network, and structures are the first target.
    names = sorted(factors, key=lambda x: (factors[x][0] != "unet", factors[x][1] != "structures"))
    pairs: list[list[tuple[str, str]]] = [[], [], []]
    for a, b in combinations(names, 2):
        differing = [index for index in range(3) if factors[a][index] != factors[b][index]]
        if len(differing) == 1:
            pairs[differing[0]].append((a, b))
    return [pair for group in pairs for pair in group]


def get_samples(a: list[Score], b: list[Score], region: str, by: str) -> list[np.ndarray]:
    """Return both variants' mean Dice for each fold or subject (`by`), in the same order."""
    a_means = compute_means(a, region, by)
    b_means = compute_means(b, region, by)
    return [np.array([means[key] for key in a_means]) for means in (a_means, b_means)]


def compare_variants(a: str, b: str, variants: dict[str, Variant]) -> list[Comparison]:
    """Run both tests for each region, on the patients that both variants have scores for."""
    trained_count = bool(variants[a].runs) + bool(variants[b].runs)
    comparisons = []
    for index, region in enumerate(REGIONS):
        a_scores, b_scores = ttest_report.select_shared_scores(variants[a], variants[b], region)
        if not a_scores:
            continue
        samples = get_samples(a_scores, b_scores, region, "fold" if trained_count else "subject_id")
        comparison = Comparison(
            a,
            b,
            region,
            student=student(*samples) if trained_count == 2 else None,
            paired=paired(*samples),
            subject_count=len({score.subject_id for score in a_scores}),
            paper_p=PAPER_P_VALUES[a, b][index] if (a, b) in PAPER_P_VALUES else "",
        )
        comparisons.append(comparison)
    return comparisons


def main() -> None:
    parser = cli.Parser(__doc__)
    add = parser.add_group("scores")
    add("--protocol", choices=PROTOCOLS, default="volumes", help=PROTOCOL_HELP)
    add("--runs", type=Path, default=Path("runs"), help="contains the runs, and gets the tables")
    add = parser.add_group("instead of the paper's comparisons")
    add("--baseline", metavar="NAME", help="test every other variant in --runs against this one")
    add("--compare", type=Path, nargs=2, metavar=("A", "B"), help="two variant directories")
    args = parser.parse_args()

    if args.compare and args.baseline:
        raise UserError("Pass either --baseline or --compare.")
    if args.compare:
        variants = load_variant_pair(args.compare, args.protocol)
        pairs = list(combinations(variants, 2))
        names = [f"{path.resolve().parent.name}-{path.name}" for path in args.compare]
        stem = args.compare[0].parent / "-".join([*names, args.protocol])
    else:
        variants = load_all_variants(args.runs, args.protocol)
        pairs = list_pairs(variants)
        stem = args.runs / args.protocol
    if args.baseline:
        if args.baseline not in variants:
            raise UserError(f"--baseline {args.baseline} is not one of {', '.join(variants)}.")
        pairs = [(args.baseline, name) for name in variants if name != args.baseline]

    comparisons = [result for a, b in pairs for result in compare_variants(a, b, variants)]
    adjusted = holm([comparison.paired.p for comparison in comparisons])
    report = ttest_report.save_ttest_report(
        stem, comparisons, adjusted, variants, args.protocol, has_paper_column=not args.compare
    )
    print(report)


if __name__ == "__main__":
    cli.run_command(main)
