"""Selects the fastest dtype and matmul backend for running a model on this CPU."""

import contextlib
import functools
from collections.abc import Iterator

import torch


def has_native_bf16() -> bool:
    """Return whether the CPU has bf16 instructions. Without them, bf16 is several times slower than fp32."""
    capabilities = torch.cpu.get_capabilities()
    return any(capabilities.get(name) for name in ("avx512_bf16", "amx_bf16"))


@contextlib.contextmanager
def _override_fp32_precision(precision: str) -> Iterator[None]:
    matmul_settings = torch.backends.mkldnn.matmul  # type: ignore[attr-defined]
    previous_precision = matmul_settings.fp32_precision
    matmul_settings.fp32_precision = precision
    try:
        yield
    finally:
        matmul_settings.fp32_precision = previous_precision


@functools.cache
def _select_fp32_precision() -> str:
    """Return "bf16" if that setting keeps fp32 accuracy on this CPU, and otherwise "ieee".

    "bf16" dispatches fp32 matmuls to oneDNN, which is twice as fast as MKL on AMD and rounds only on some CPUs.
    """
    x = torch.randn(512, 512, generator=torch.Generator().manual_seed(0), dtype=torch.float32)
    with _override_fp32_precision("bf16"):
        max_error = (x @ x - x.double() @ x.double()).abs().max()
    return "bf16" if max_error < 1e-3 else "ieee"


def use_fastest_fp32_matmul() -> contextlib.AbstractContextManager[None]:
    return _override_fp32_precision(_select_fp32_precision())
