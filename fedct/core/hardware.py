"""The device and number format that suit this machine."""

import ctypes
import functools
import logging
import platform
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager

import torch

from fedct.errors import InputError

log = logging.getLogger(__name__)

PRECISIONS = {"float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}
CPU = torch.device("cpu")


def choose_devices(names: str = "auto") -> list[torch.device]:
    """`auto` is the first CUDA device, or else the CPU; `all` is every one; commas separate several."""
    gpus = [f"cuda:{index}" for index in range(torch.cuda.device_count())]
    aliases = {"auto": gpus and ["cuda"], "all": gpus}
    chosen = [name.strip() for name in names.split(",")]
    if names in aliases:
        chosen = aliases[names] or ["cpu"]
    known = ["cpu", *(["cuda", *gpus] if gpus else [])]
    for name in chosen:
        if name not in known:
            raise InputError(
                f"This machine has no device {name!r}. Choose one of: {', '.join([*aliases, *known])}."
            )
    distinct_gpus = len(set(chosen) & set(gpus)) == len(chosen)
    on_cpu = set(chosen) == {"cpu"}  # in tests, CPU processes stand in for GPUs
    if len(chosen) > 1 and not (distinct_gpus or on_cpu):
        raise InputError(
            f"The devices {names!r} do not go together. Name each GPU once, as in cuda:0,cuda:1."
        )
    keep_freed_memory()
    return [torch.device(name) for name in chosen]


def choose_device(names: str = "auto") -> torch.device:
    """For work that takes one device."""
    first, *others = choose_devices(names)
    if others:
        log.info("Using %s. Only training spreads over several devices.", first)
    return first


@functools.cache
def keep_freed_memory() -> None:
    """glibc hands each image-sized block back to the system, and faulting it in again costs more than using it."""
    if platform.libc_ver()[0] == "glibc":
        mallopt, trim_threshold, mmap_threshold = ctypes.CDLL(None).mallopt, -1, -3
        mallopt(trim_threshold, 1 << 29)
        for size_bytes in (1 << 25, 1 << 27):  # older versions accept only the first
            mallopt(mmap_threshold, size_bytes)


def fastest_precision(device: torch.device, *, training: bool = False) -> torch.dtype:
    """A 16-bit format where the hardware computes in it natively: emulated, it is slower than float32."""
    if device.type == "cuda":
        if not training:
            return torch.float16  # as fast as bfloat16 and eight times as fine, but gradients underflow in it
        return torch.bfloat16 if torch.cuda.is_bf16_supported(including_emulation=False) else torch.float32
    native = torch.cpu._is_avx512_bf16_supported() and torch.backends.mkldnn.is_available()
    return torch.bfloat16 if native and torch.ops.mkldnn._is_mkldnn_bf16_supported() else torch.float32


@contextmanager
def computing_in(precision: torch.dtype, device: torch.device) -> Iterator[None]:
    """Run convolutions at this precision. Images and their sums stay in float32."""
    with ExitStack() as stack:
        if device.type == "cuda":
            # By default cuDNN rounds float32 to 10 bits, which would spoil it as the reference.
            stack.enter_context(torch.backends.cudnn.flags(enabled=True, benchmark=True, allow_tf32=False))
        if precision != torch.float32:
            stack.enter_context(torch.autocast(device.type, precision))
        yield


def precision_name(precision: torch.dtype) -> str:
    return str(precision).removeprefix("torch.")
