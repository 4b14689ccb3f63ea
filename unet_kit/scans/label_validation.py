"""Validate a label map against the voxels: oedema is outermost, and enhancing tumour enhances."""

from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from functools import cache

import numpy as np

from loss import ENHANCING, NECROTIC, OEDEMA
from unet_kit.scans import label_maps, loading
from unet_kit.scans.label_maps import LabelStatistics
from unet_kit.scans.naming import Case, LabelMap
from unet_kit.utils.errors import UserError

SAMPLE_SIZE = 10  # masks that represent a set


def pool_statistics(masks: Iterable[LabelStatistics]) -> LabelStatistics:
    by_value = defaultdict(list)
    for statistics in masks:
        for value, row in statistics.items():
            by_value[value].append(row)
    return {value: np.median(rows, axis=0) for value, rows in sorted(by_value.items())}


def is_contradicted(label_map: LabelMap, statistics: LabelStatistics) -> bool:
    rows = {value: row for value, row in statistics.items() if label_map.get(value)}
    if len(rows) == 1:  # a binary mask is the whole tumour, and never its core
        return label_map[next(iter(rows))] != OEDEMA
    for value, (surface, enhancement) in rows.items():
        if label_map[value] == OEDEMA and enhancement > 0.9:  # real oedema reaches 0.6
            return True
        for other, (other_surface, other_enhancement) in rows.items():
            labels = label_map[value], label_map[other]
            if labels == (OEDEMA, NECROTIC) and other_surface > 1.2 * surface:
                return True
            if labels[0] == ENHANCING != labels[1] and other_enhancement > enhancement + 0.15:
                return True
    return False


class LabelValidator:
    """Judges a mask by itself if it has every label, and otherwise together with its set."""

    def __init__(self, cases: list[Case], flag: str = "--labels") -> None:
        self.cases = cases
        self.flag = flag
        self.get_set_statistics = cache(self.measure_set)

    def measure_set(self, label_map_text: str) -> LabelStatistics:
        cases = [case for case in self.cases if str(case.label_map) == label_map_text]
        cases = [case for case in cases if "seg" in case.files]
        masks = []
        for case in cases[:: -(-len(cases) // SAMPLE_SIZE)]:
            with suppress(UserError):  # reported when that case is processed
                masks.append(loading.load_scan(case, allow_missing=True).label_statistics)
        return pool_statistics(masks)

    def check_labels(self, case: Case, scan: loading.Scan) -> list[str]:
        statistics = scan.label_statistics
        if not scan.has_reference or not case.label_map:
            return []
        is_wrong = is_contradicted(case.label_map, statistics)
        if (is_wrong or len(statistics) < 3) and len(self.cases) > 1:
            pooled = self.get_set_statistics(str(case.label_map))
            if len(statistics) < 2 or is_contradicted(case.label_map, pooled):
                statistics = pooled
                is_wrong = is_contradicted(case.label_map, pooled)
        failures = label_maps.check_erased_labels(scan.mask_values, case)
        if is_wrong:
            labels = label_maps.format_label_map(case.label_map)
            suggestion = label_maps.suggest_labels(statistics, self.flag)
            failures.append(f"the voxels of {case.files['seg']} contradict {labels}. {suggestion}")
        return failures
