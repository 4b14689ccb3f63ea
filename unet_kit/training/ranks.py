"""Under torchrun, each rank trains whole runs. The ranks exchange no gradients."""

import os
from datetime import timedelta

import numpy as np
import torch.distributed

from unet_kit.evaluation.variants import Runs
from unet_kit.inference.checkpoint import Checkpoint

BARRIER_TIMEOUT = timedelta(days=365)  # ranks may finish days apart


def estimate_cost(run: Checkpoint) -> float:
    """Estimate the remaining time, from the parameter count. Scoring adds about 2%."""
    parameter_count = sum(parameter.numel() for parameter in run.build_model().parameters())
    return (1.02 - run.done) * (run.settings.minutes or parameter_count)


def select_share(runs: Runs) -> Runs:
    """Return this process's runs. The longest go first, each to the least busy rank."""
    rank_count = int(os.environ.get("WORLD_SIZE", 1))
    if rank_count == 1:
        return runs
    # No rank starts training before all have planned, so all compute the same assignment.
    torch.distributed.init_process_group("gloo", timeout=BARRIER_TIMEOUT)
    torch.distributed.barrier()

    costs = {directory: estimate_cost(run) for directory, run in runs.items()}
    loads = np.zeros(rank_count)
    share = {}
    for directory in sorted(costs, key=costs.__getitem__, reverse=True):
        rank = loads.argmin()
        loads[rank] += costs[directory]
        if rank == int(os.environ["RANK"]):
            share[directory] = runs[directory]
    return share


def wait_for_all() -> None:
    """Exit together. Five minutes after one machine's ranks exit, torchrun would stop the rest."""
    if int(os.environ.get("WORLD_SIZE", 1)) > 1:
        torch.distributed.barrier()
        torch.distributed.destroy_process_group()
