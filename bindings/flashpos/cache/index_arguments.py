"""Index arguments, such as `sequences` and `new_lengths`: validation on the host, and cached uploads to the device."""

import functools
from collections.abc import Sequence

import numpy as np
import torch
from torch import Tensor

from flashpos.core import validation
from flashpos.core.dispatch import is_capturing
from flashpos.core.torch_private import get_current_stream_id, is_plain_eager

# A parsed argument: an int64 array if the host can read the values, and otherwise a tensor on the device.
IndexArray = np.ndarray | Tensor
# The same argument as a caller may give it.
IndexArrayLike = int | Sequence[int] | IndexArray

_DEFAULT_MAX_VALUE = 2**62


def is_host_readable(values: Tensor) -> bool:
    """Return True if reading `values` needs neither a synchronization nor a graph break."""
    return values.is_cpu and not torch.compiler.is_compiling()


def validate_integer_list(
    name: str, values: Sequence[int], min_value: int = 0, max_value: int | None = None
) -> list[int]:
    """Return `values` as a list. Raise unless each is an integer from `min_value` to `max_value`, inclusive."""
    if max_value is None:
        max_value = _DEFAULT_MAX_VALUE
    # The fast path for Python ints needs no function call for each value.
    are_python_ints = not torch.compiler.is_compiling() and set(map(type, values)) == {int}
    if are_python_ints and min_value <= min(values) and max(values) <= max_value:
        return list(values)
    integers = [validation.validate_integer(f"each of {name}", value, minimum=min_value) for value in values]
    for value in integers:
        if value > max_value:
            raise ValueError(f"each of {name} must be at most {max_value}, got {value}")
    return integers


def parse_index_array(
    name: str,
    values: IndexArrayLike,
    device: torch.device,
    sequence_count: int | None,
    min_value: int = 0,
    max_value: int | None = None,
) -> IndexArray:
    """Return `values` as a one-dimensional index array with `sequence_count` entries, or any number if that is None.

    A single integer is broadcast. The range is validated only if the host can read the values.
    """
    if isinstance(values, np.ndarray) and torch.compiler.is_compiling():
        values = torch.as_tensor(values, device=device)
    if isinstance(values, Tensor):
        validation.validate_tensor(name, values, validation.LENGTH_DTYPES)
        expected_size = values.numel() if sequence_count is None else sequence_count
        validation.validate_shape(name, values, "[sequences]", (expected_size,))
        if not is_host_readable(values):
            validation.validate_tensor(name, values, (values.dtype,), device)
            return values
    entries = values.tolist() if isinstance(values, (Tensor, np.ndarray)) else values
    if not isinstance(entries, Sequence):
        entries = [entries] * (1 if sequence_count is None else sequence_count)
    if sequence_count is not None and len(entries) != sequence_count:
        raise ValueError(f"{name} must have one entry for each of the {sequence_count} sequences, got {len(entries)}")
    integers = validate_integer_list(name, entries, min_value, max_value)
    if torch.compiler.is_compiling():
        return torch.tensor(integers, dtype=torch.int64, device=device)
    return np.array(integers, np.int64)


def parse_seq_indices(sequences: IndexArrayLike, device: torch.device, batch_size: int) -> IndexArray:
    """Return `sequences` as an index array of distinct sequences. The kernels detect duplicates in a device tensor."""
    seq_indices = parse_index_array("sequences", sequences, device, None, 0, batch_size - 1)
    is_on_host = isinstance(seq_indices, np.ndarray)
    if len(seq_indices) > batch_size or (is_on_host and len(set(seq_indices.tolist())) < len(seq_indices)):
        actual = seq_indices.tolist() if is_on_host else f"{len(seq_indices)} indices for {batch_size} sequences"
        raise ValueError(f"sequences must contain each sequence index at most once, got {actual}")
    return seq_indices


@functools.lru_cache(maxsize=16)
def _upload_cached(content: bytes, shape: tuple[int, ...], device: torch.device, stream_id: int) -> Tensor:
    """Upload an int64 array.

    `stream_id` is in the cache key because, after an eviction, the allocator waits only for the allocating stream.
    """
    return torch.from_numpy(np.frombuffer(content, np.int64).reshape(shape).copy()).to(device)


def move_to_device(values: IndexArray, device: torch.device) -> Tensor:
    """Return `values` as a tensor on `device`, which the caller must not modify.

    Uploads are cached, since each layer of a model passes the same values and an upload synchronizes with the GPU.
    """
    if isinstance(values, Tensor):
        return values
    if is_capturing(device):
        raise ValueError("a CUDA graph cannot capture integers from the host: pass them as tensors on the GPU")
    if device.type != "cuda" or not is_plain_eager():
        return torch.from_numpy(values).to(device)
    content = values.astype(np.int64, copy=False).tobytes()
    return _upload_cached(content, values.shape, device, get_current_stream_id(device.index))
