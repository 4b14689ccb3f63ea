"""Select devices and their compute dtype, and configure the process for them."""

import ctypes
import os
import platform
import re
from collections.abc import Iterator
from contextlib import contextmanager

import torch

from unet_kit.utils import logger
from unet_kit.utils.errors import UserError
from unet_kit.utils.parallel import CORE_COUNT

MAX_INFERENCE_WORKERS = 4  # each holds one patient, which takes about 0.5 GB


def get_gpu_problem(index: int) -> str:
    """Return why torch cannot use a GPU that device_count() includes, or an empty string."""
    if not torch.cuda.is_available():
        return "the NVIDIA driver is too old for this build of torch, or failed to start"
    # Machine code (sm_) runs on later GPUs of its major version, and PTX (compute_) on all later.
    targets = re.findall(r"(sm|compute)_(\d+)(\d)", " ".join(torch.cuda.get_arch_list()))
    capability = torch.cuda.get_device_capability(index)
    for code_type, major, minor in targets:
        is_same_major = int(major) == capability[0]
        if (int(major), int(minor)) <= capability and (is_same_major or code_type == "compute"):
            return ""
    name = torch.cuda.get_device_name(index)
    return f"this build of torch has no kernels for the {name}" if targets else ""  # ROCm has none


def select_devices(name: str | None) -> list[torch.device]:
    """Return the named device, else all usable GPUs, MPS or the CPU. Under torchrun, return one."""
    gpu_count = 0 if name in ("cpu", "mps") else torch.cuda.device_count()
    problems = {f"cuda:{index}": get_gpu_problem(index) for index in range(gpu_count)}
    gpus = [gpu for gpu, problem in problems.items() if not problem]
    available = gpus + ["mps"] * torch.backends.mps.is_available() + ["cpu"]
    names = gpus if gpus and name in (None, "cuda") else [name or available[0]]
    for gpu in sorted(problems.keys() - gpus):
        logger.warning(f"{gpu} is not used, as {problems[gpu]}. See pytorch.org for other builds.")
    if names[0] not in available:
        raise UserError(f"--device {name} is not available. Use {' or '.join(available)}.")
    if "LOCAL_RANK" in os.environ:
        names = [names[int(os.environ["LOCAL_RANK"]) % len(names)]]
    return list(map(torch.device, names))


def get_compute_dtype(device: torch.device) -> torch.dtype:
    """Return a 16-bit dtype if the hardware supports one. Weights and loss stay in float32."""
    if device.type == "cuda":
        # torch.cuda.is_bf16_supported applies this rule to the current GPU, not to `device`.
        has_bfloat16 = torch.version.hip or torch.cuda.get_device_capability(device)[0] >= 8
        return torch.bfloat16 if has_bfloat16 else torch.float16
    uses_avx512 = device.type == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX512"
    if uses_avx512 and torch.cpu.get_capabilities()["avx512_bf16"]:
        return torch.bfloat16
    return torch.float32


def configure_process(device: torch.device) -> None:
    """Change process-wide settings for speed on `device`. Only commands call this."""
    if device.type == "cuda":
        torch.cuda.set_device(device)
        torch.backends.cudnn.benchmark = True  # the input shapes repeat, so autotuning pays

    # torchrun limits each rank to one thread. Divide the cores among the ranks instead.
    rank_count = int(os.environ.get("LOCAL_WORLD_SIZE", 1))
    if rank_count > 1 and torch.get_num_threads() == 1:
        torch.set_num_threads(max(1, CORE_COUNT // rank_count))

    # By default glibc unmaps large blocks, and the kernel zeroes them again in every step.
    if platform.libc_ver()[0] == "glibc":
        libc = ctypes.CDLL(None)
        libc.mallopt(-4, 0)  # M_MMAP_MAX; see `man mallopt`
        libc.mallopt(-1, -1)  # M_TRIM_THRESHOLD
        libc.mallopt(-8, 1)  # M_ARENA_MAX: other threads' arenas would still unmap


@contextmanager
def configure_inference(device: torch.device, patient_count: int) -> Iterator[int]:
    """Divide torch's threads among workers, and yield their count. Only commands call this.

    Whole patients in parallel keep every core busy, also during the steps that torch does not run.
    """
    thread_count = torch.get_num_threads()
    autotunes = torch.backends.cudnn.benchmark
    limit = 1 if device.type == "mps" else MAX_INFERENCE_WORKERS  # MPS has one command queue
    worker_count = max(1, min(limit, thread_count, patient_count))
    torch.set_num_threads(thread_count // worker_count)
    torch.backends.cudnn.benchmark = False  # crops have too many shapes to autotune each
    try:
        yield worker_count
    finally:
        torch.set_num_threads(thread_count)
        torch.backends.cudnn.benchmark = autotunes
