"""Device selection and process configuration, with CUDA mocked."""

import pytest
import torch

from tests.helpers import CPU
from unet_kit.fast.optimize import compile_for_gpu
from unet_kit.utils import devices
from unet_kit.utils.errors import UserError


def test_ranks_divide_cores(monkeypatch):
    thread_counts = []
    monkeypatch.setenv("LOCAL_WORLD_SIZE", "3")
    monkeypatch.setattr(devices, "CORE_COUNT", 16)
    monkeypatch.setattr(torch, "get_num_threads", lambda: 1)
    monkeypatch.setattr(torch, "set_num_threads", thread_counts.append)
    devices.configure_process(CPU)
    assert thread_counts == [5]


@pytest.fixture
def mock_gpus(monkeypatch):
    def configure(*capabilities, is_available=True, architectures="sm_75 sm_80 sm_86 sm_90"):
        def get_capability(device):
            return capabilities[device if isinstance(device, int) else device.index]

        monkeypatch.setattr(torch.backends.mps, "is_available", lambda: False)
        monkeypatch.setattr(torch.cuda, "device_count", lambda: len(capabilities))
        monkeypatch.setattr(torch.cuda, "is_available", lambda: is_available)
        monkeypatch.setattr(torch.cuda, "get_arch_list", architectures.split)
        monkeypatch.setattr(torch.cuda, "get_device_capability", get_capability)
        monkeypatch.setattr(torch.cuda, "get_device_name", lambda index: "test GPU")

    return configure


def test_old_driver_falls_back_to_cpu_with_reason(mock_gpus, caplog):
    mock_gpus((8, 0), is_available=False)
    assert devices.select_devices(None) == [CPU] and "driver" in caplog.text
    with pytest.raises(UserError, match="--device cuda is not available"):
        devices.select_devices("cuda")


def test_gpus_without_kernels_are_skipped(mock_gpus, caplog):
    mock_gpus((6, 0), (7, 0), (8, 9), (10, 0))  # P100, V100, RTX 4090, B200
    assert devices.select_devices(None) == [torch.device("cuda:2")]
    assert caplog.text.count("no kernels for the test GPU") == 3
    mock_gpus((7, 0), (10, 0), architectures="sm_80 compute_90")
    assert devices.select_devices(None) == [torch.device("cuda:1")]


def test_compute_dtype_follows_selected_gpu(mock_gpus):
    mock_gpus((9, 0), (7, 5))
    dtypes = [devices.get_compute_dtype(torch.device("cuda", index)) for index in (0, 1)]
    assert dtypes == [torch.bfloat16, torch.float16]


@pytest.mark.parametrize("compiler, reason", [(None, "no C compiler"), ("gcc", "Python.h")])
def test_training_continues_without_compiler(compiler, reason, mock_gpus, monkeypatch, caplog):
    def fail(function):
        raise RuntimeError("Python.h: No such file")

    mock_gpus((9, 0))
    monkeypatch.delenv("CC", raising=False)
    monkeypatch.setattr("shutil.which", lambda name: compiler)
    monkeypatch.setattr(torch, "compile", fail)
    net = torch.nn.Identity()
    assert compile_for_gpu(net, [torch.device("cuda:0")], 10**7) is net
    assert reason in caplog.text
