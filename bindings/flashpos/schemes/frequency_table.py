"""What the kernels need of a RoPE spec: its `Rotation`, and its fixed-point frequency table, cached on each device."""

import functools
import math

import torch
from torch import Tensor

from flashpos.core.dispatch import is_capturing
from flashpos.core.torch_private import disable_dispatch_modes
from flashpos.schemes.scalings import compute_unscaled_frequencies
from flashpos.schemes.spec import compute_position_axes, format_spec, parse_spec
from flashpos_kernels.position.rotation import Rotation

# A CUDA graph holds only a table's address, so a table that has been captured must never be freed. The first tables
# of a process are retained too, so that their calls need not check for a capture.
_MAX_AUTO_RETAINED_TABLES = 256
_retained_tables: dict[tuple[str, torch.device], Tensor] = {}


@functools.lru_cache(maxsize=1024)
def get_rotation(spec: str) -> Rotation:
    """Return the channel layout and the amplitude of `spec`."""
    parsed = parse_spec(spec)
    amplitude = 1.0 if parsed.scaling is None else parsed.scaling.compute_amplitude()
    return Rotation(parsed.rotary_dim, parsed.pairing == "interleaved", amplitude)


def resolve_spec_at_length(spec: str, length: int) -> str:
    """Return the length-independent spec for a sequence of `length` tokens, as `Rope.at_length` does."""
    scaling = parse_spec(spec).scaling
    if scaling is None or not scaling.depends_on_length:
        return spec
    return _resolve_length_dependent_spec(spec, max(length, 0))


@functools.lru_cache(maxsize=1024)
def _resolve_length_dependent_spec(spec: str, length: int) -> str:
    fields = parse_spec(spec)._asdict()
    resolved_scaling = fields.pop("scaling").resolve_at_length(length, fields["rotary_dim"], fields["base"])
    return format_spec(fields, resolved_scaling)


def _convert_to_fixed_point(radians: float) -> int:
    """Return round(frac(radians / 2π) · 2^64) as a signed 64-bit integer: revolutions in units of 2^−64."""
    revolutions = math.remainder(radians / math.tau, 1)
    return (round(revolutions * 2**64) + 2**63) % 2**64 - 2**63


# The cache is bounded, since dynamic NTK scaling has different frequencies at every length.
@functools.lru_cache(maxsize=1024)
def _upload_frequency_table(spec: str, device: torch.device) -> Tensor:
    if is_capturing(device):
        raise RuntimeError(
            "a Rope cannot upload its frequencies while a CUDA graph is capturing: "
            "call rope.upload(device), or run the step once, before the capture"
        )
    parsed = parse_spec(spec)
    compute_frequencies = compute_unscaled_frequencies if parsed.scaling is None else parsed.scaling.compute_frequencies
    frequencies = compute_frequencies(parsed.rotary_dim, parsed.base)
    fixed_point_frequencies = [_convert_to_fixed_point(radians) for radians in frequencies]
    position_axes = compute_position_axes(parsed.rotary_dim, parsed.sections, parsed.cycled)
    with torch.inference_mode(False), disable_dispatch_modes():
        return torch.tensor([fixed_point_frequencies, position_axes], dtype=torch.int64, device=device)


def get_frequency_table(spec: str, device: torch.device) -> Tensor:
    """Return int64 [2, pairs] on `device`: each pair's fixed-point frequency, and its position axis."""
    table = _retained_tables.get((spec, device))
    if table is None:
        table = _upload_frequency_table(spec, device)
        if len(_retained_tables) < _MAX_AUTO_RETAINED_TABLES or is_capturing(device):
            _retained_tables[spec, device] = table
        elif device.type == "cuda":
            # `_upload_frequency_table` may evict the table while this stream reads it. Its cache cannot be keyed by
            # stream, since a capture must find the table that was uploaded on the warm-up stream.
            with disable_dispatch_modes():
                table.record_stream(torch.cuda.current_stream(device))
    return table


def is_table_retained(spec: str, device: torch.device) -> bool:
    """Return True if the frequency table of `spec` on `device` will never be freed."""
    return (spec, device) in _retained_tables


def retain_frequency_table(spec: str, device: torch.device) -> None:
    """Upload the frequency table of `spec` to `device`, and keep it for the lifetime of the process."""
    _retained_tables[spec, device] = get_frequency_table(spec, device)
