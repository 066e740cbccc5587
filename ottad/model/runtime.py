"""The device, its threads and the allocator."""

import ctypes
import gc
import math
import os
import platform
from collections.abc import Iterable
from contextlib import suppress

import psutil
import torch

from ottad.errors import OttadError

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD = -1, -3
_DEFAULT_THREADS = torch.get_num_threads()  # it heeds OMP_NUM_THREADS
_GLIBC = ctypes.CDLL(None) if platform.libc_ver()[0] == "glibc" else None


def pick_device(name: str) -> torch.device:
    device = torch.device(("cuda" if torch.cuda.is_available() else "cpu") if name == "auto" else name)
    if device.type == "cuda" and (device.index or 0) >= torch.cuda.device_count():
        # Not a usage error: a driver that is late at boot deserves another try.
        raise OttadError(f"`model.device` is {name}, but torch sees {torch.cuda.device_count()} CUDA devices")
    return device


def cores() -> int:
    """Physical cores that this process may run on."""
    allowed = len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1
    return min(allowed, psutil.cpu_count(logical=False) or allowed)


def tune_process(device: torch.device, threads: int | None, *, tight_memory: bool) -> None:
    """Beside a GPU, the CPU's sums are too small to share out. cuDNN's attention is compiled for each batch size."""
    torch.set_num_threads(threads or (1 if device.type == "cuda" else min(cores(), _DEFAULT_THREADS)))
    torch.backends.cuda.enable_cudnn_sdp(False)
    tune_allocator(tight_memory=tight_memory)


def tune_allocator(*, tight_memory: bool) -> None:
    """Reusing freed activations saves a page fault per 4 KiB. Under a memory limit they go back at once instead."""
    if _GLIBC:
        _GLIBC.mallopt(_M_MMAP_THRESHOLD, 2**18 if tight_memory else 2**30)
        _GLIBC.mallopt(_M_TRIM_THRESHOLD, 2**22 if tight_memory else 2**30)


def release_memory() -> None:
    gc.collect()
    torch.cuda.empty_cache()
    if _GLIBC:
        _GLIBC.malloc_trim(0)


def used_bytes(device: torch.device, children: Iterable[int] = ()) -> int:
    """An integrated GPU's memory is part of the process's own."""
    own, on_gpu = psutil.Process().memory_info().rss, gpu_bytes(device)
    total = max(own, on_gpu) if _is_integrated(device) else own + on_gpu
    for pid in children:
        with suppress(psutil.Error):
            total += psutil.Process(pid).memory_info().rss
    return total


def _is_integrated(device: torch.device) -> bool:
    return device.type == "cuda" and bool(torch.cuda.get_device_properties(device).is_integrated)


def gpu_bytes(device: torch.device) -> int:
    return torch.cuda.memory_reserved(device) if device.type == "cuda" else 0


def free_gpu_bytes(device: torch.device) -> float:
    """An integrated GPU draws on the system's memory, and has no limit of its own."""
    if device.type != "cuda" or _is_integrated(device):
        return math.inf
    return torch.cuda.mem_get_info(device)[0]


def cached_gpu_bytes(device: torch.device) -> int:
    """What torch holds for the next batch's activations."""
    return gpu_bytes(device) and gpu_bytes(device) - torch.cuda.memory_allocated(device)


def is_out_of_memory(error: BaseException) -> bool:
    """Jetsons report it as an NVML assertion. The CPU allocator, the driver and its libraries have their own words."""
    signs = ("NVML_SUCCESS", "can't allocate memory", "CUDA error: out of memory", "ALLOC_FAILED", "ALLOCATION_FAILED")
    return isinstance(error, MemoryError | torch.OutOfMemoryError) or any(sign in str(error) for sign in signs)


def has_avx512(device: torch.device) -> bool:
    return device.type == "cpu" and torch.backends.cpu.get_cpu_capability() == "AVX512"


def half_type(device: torch.device) -> torch.dtype | None:
    """The 16-bit type that this hardware multiplies natively, if any."""
    if device.type == "cuda":
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float16
    return torch.bfloat16 if has_avx512(device) and torch.cpu._is_avx512_bf16_supported() else None
