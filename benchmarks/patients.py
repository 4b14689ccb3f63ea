"""The rows of speed.py that need real scans: conversion, loading and the metrics."""

import subprocess
import sys
import tempfile
import time
from collections.abc import Callable
from pathlib import Path

import numpy as np
lazy import nibabel as nib
lazy from medpy.metric import binary

import data
from benchmarks.job import ROOT
from loss import REGIONS, get_region_masks
from unet_kit.evaluation.metrics import compute_metrics
from unet_kit.scans import discovery
from unet_kit.utils.tables import Table


def time_call(function: Callable[..., object], *arguments: object) -> float:
    start = time.perf_counter()
    function(*arguments)
    return time.perf_counter() - start


def run_script(script: Path, *arguments: str | Path) -> None:
    subprocess.run([sys.executable, script, *arguments], check=True, capture_output=True)


def read_with_nibabel(paths: list[Path]) -> None:
    for path in paths:
        np.asarray(nib.Nifti1Image.from_filename(path).dataobj)


def time_metrics(patient: data.Patient) -> tuple[float, float]:
    """Return our time and MedPy's, for a shifted copy of the mask with a distant false positive."""
    _, reference, spacing = patient
    prediction = np.roll(reference, (1, 3, -2), (0, 1, 2))
    prediction[30:33, 90:93, 90:93] = 4
    predicted_masks, reference_masks = get_region_masks(prediction), get_region_masks(reference)

    start = time.perf_counter()
    metrics = compute_metrics(prediction, reference, spacing)
    middle = time.perf_counter()
    for region in REGIONS:
        p, g = predicted_masks[region], reference_masks[region]
        if g.any():
            expected = binary.dc(p, g), binary.hd95(p, g, spacing)
            assert np.allclose((metrics[region]["dice"], metrics[region]["hd95"]), expected)
    return middle - start, time.perf_counter() - middle


def measure_patients(scans: Path) -> Table:
    cases = discovery.find_cases([scans])
    paths = [path for case in cases for path in case.files.values()]
    reading = time_call(read_with_nibabel, paths) / len(cases)

    with tempfile.TemporaryDirectory() as directory:
        conversion = time_call(run_script, ROOT / "convert.py", scans, directory) / len(cases)
        cohort = data.find_patients(Path(directory))
        loading = time_call(data.load, cohort) / len(cases)
        times = [time_metrics(cohort[name]()) for name in list(cohort)[:3]]
        metrics, medpy = np.median(times, axis=0)

    nibabel = f"nibabel reading the files, {reading:.2f} s"
    rows = [
        ("all five metrics", metrics, f"MedPy's Dice and HD95, {medpy:.2f} s"),
        ("validate and convert", conversion, nibabel),
        ("load and preprocess", loading, nibabel),
    ]
    return [
        {"per patient": task, "unet-inception": f"{seconds:.2f} s", "baseline": baseline}
        for task, seconds, baseline in rows
    ]
