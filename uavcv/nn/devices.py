"""Selection of PyTorch devices, precision and batch size."""

import copy
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import psutil
import torch
from torch import nn

from uavcv.core.errors import UavcvError, UsageError

TrainingCallback = Callable[[float, float, float], None]
"""Receives the completed fraction of a run, the completed epochs and the latest loss."""

_GPU_BATCH_SIZES = (64, 32, 16)
# A larger batch would leave a small dataset too few optimizer steps in the default epoch count.
_MIN_STEPS_PER_EPOCH = 32
_PROBE_SIZE_PX = 128
_CGROUP_LIMIT_PATHS = ("/sys/fs/cgroup/memory.max", "/sys/fs/cgroup/memory/memory.limit_in_bytes")


@contextmanager
def preserve_torch_state() -> Iterator[None]:
    """Restore PyTorch's thread count, TF32 setting and CPU random state on exit."""
    thread_count, allow_tf32 = torch.get_num_threads(), torch.backends.cudnn.allow_tf32
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        torch.set_num_threads(thread_count)
        torch.backends.cudnn.allow_tf32 = allow_tf32


def select_device(device_spec: str) -> torch.device:
    if device_spec == "cuda" and not torch.cuda.is_available():
        raise UavcvError("--device cuda: PyTorch finds no CUDA device; use --device cpu")
    return torch.device("cuda" if device_spec != "cpu" and torch.cuda.is_available() else "cpu")


def select_devices(device_spec: str) -> list[torch.device]:
    """Parse `auto`, `cpu`, `cuda` or GPU indices such as `0,1`. `cpu,cpu` is two processes."""
    if device_spec in ("auto", "cuda"):
        return [select_device(device_spec)]
    if set(names := device_spec.split(",")) == {"cpu"}:
        return [torch.device("cpu")] * len(names)
    gpu_indices = [name.strip().removeprefix("cuda:") for name in names]
    if not all(map(str.isdecimal, gpu_indices)) or len(set(gpu_indices)) < len(gpu_indices):
        raise UsageError(
            f"--device {device_spec}: expected auto, cpu, cuda, or GPU indices such as 0,1"
        )
    if max(map(int, gpu_indices)) >= (gpu_count := torch.cuda.device_count()):
        raise UavcvError(
            f"--device {device_spec}: PyTorch finds {gpu_count} CUDA devices; use --device cpu"
        )
    return [torch.device("cuda", int(index)) for index in gpu_indices]


def supports_bfloat16(device: torch.device) -> bool:
    if device.type == "cuda":
        return torch.cuda.is_bf16_supported(including_emulation=False)
    return torch.cpu._is_avx512_bf16_supported()


def get_cache_bytes(devices: list[torch.device]) -> int:
    """Return the host memory for decoded images: on GPUs, a quarter of the total; else 0.

    A CPU decodes images much faster than it trains on them, so it needs no larger cache.
    """
    if devices[0].type == "cpu":
        return 0
    total_bytes = psutil.virtual_memory().total
    for path in _CGROUP_LIMIT_PATHS:
        with suppress(OSError, ValueError):  # The file is absent, or holds "max".
            total_bytes = min(total_bytes, int(Path(path).read_text()))
    return total_bytes // 4 // len(devices)  # Each device's process has a copy.


def choose_batch_size(
    network: nn.Module, image_size: int, crops_per_epoch: float, memory_bytes: int, minimum: int
) -> int:
    """Return the largest batch size for which the float32 activations fit half `memory_bytes`."""
    saved_bytes = {}

    def record_size(tensor: torch.Tensor) -> torch.Tensor:
        saved_bytes[tensor.data_ptr()] = tensor.nbytes
        return tensor.detach()

    probe = copy.deepcopy(network).train()
    with torch.autograd.graph.saved_tensors_hooks(record_size, lambda tensor: tensor):
        outputs = probe(torch.zeros(2, 3, _PROBE_SIZE_PX, _PROBE_SIZE_PX))
    del outputs  # They kept the saved tensors alive, so that each address is counted once.
    for parameter in probe.parameters():
        saved_bytes.pop(parameter.data_ptr(), None)
    crop_bytes = sum(saved_bytes.values()) / 2 * (image_size / _PROBE_SIZE_PX) ** 2
    limit = min(memory_bytes / 2 / crop_bytes, crops_per_epoch / _MIN_STEPS_PER_EPOCH)
    return next((size for size in _GPU_BATCH_SIZES if size <= limit), minimum)
