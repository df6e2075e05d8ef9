"""The accuracy checks. Each is written once against `api`, which is either flashpos or a ReferenceApi.

Users select checks by name with `--only`, so the names must not change.
"""

import functools
import itertools
from collections.abc import Callable, Sequence
from types import ModuleType
from typing import Any, NamedTuple

import torch
from torch import Tensor

import flashpos as fp
from flashpos import reference
from flashpos_bench.common.schemes import make_example_scalings

_HEAD_DIM = 128
_LARGE_POSITION = 10_000_000
# Above the minimum key count for ALiBi tile pruning.
_PRUNING_SEQLEN = 1300
_FP8_DTYPE = torch.float8_e4m3fn

_Shape = tuple[int, ...]


class Check(NamedTuple):
    name: str
    function: Callable[..., Tensor | Sequence[Tensor]]  # Called as function(api, *inputs).
    input_shapes: Sequence[_Shape]
    backward: bool = True  # Whether the gradients are checked too.


class ReferenceApi:
    """The functions of `flashpos.reference` under flashpos's names, computing in `compute_dtype`."""

    def __init__(self, compute_dtype: torch.dtype) -> None:
        self.apply_rope = self.apply_rope_ = functools.partial(reference.apply_rope, arithmetic=compute_dtype)
        self.attention = functools.partial(reference.attention, arithmetic=compute_dtype)
        self.packed_attention = functools.partial(reference.packed_attention, arithmetic=compute_dtype)
        self.merge_attention, self.sinusoidal = reference.merge_attention, reference.sinusoidal

    @staticmethod
    def add_sinusoidal_(x: Tensor, positions: int) -> Tensor:
        return x + reference.sinusoidal(*x.shape[1:], dtype=x.dtype, device=x.device, positions=positions)


Api = ModuleType | ReferenceApi


def _make_rope(pairing: str = "half", **options: Any) -> fp.Rope:
    return fp.Rope(_HEAD_DIM, pairing=pairing, **options)


def _compute_shifted_scores(api: Api, q: Tensor, k: Tensor) -> list[Tensor]:
    """Compute QK^T for each scaling. flashpos at a large offset must equal the reference at offset 0."""
    start_position = _LARGE_POSITION if api is fp else 0
    scores = []
    for scaling in make_example_scalings(_HEAD_DIM).values():
        rotated_q, rotated_k = api.apply_rope(q, k, _make_rope(scaling=scaling).at_length(4096), start_position)
        assert rotated_k is not None
        scores.append(torch.einsum("bihd,bjhd->bhij", rotated_q.double(), rotated_k.double()).to(q.dtype))
    return scores


def _make_encoding_checks(device: str, seqlen: int) -> list[Check]:
    """Create the checks of RoPE and of the sinusoidal encoding."""

    def make_check(name: str, rope: fp.Rope | fp.RopeTables, positions: Tensor | int | None = None) -> Check:
        shapes = (2, seqlen, 2, _HEAD_DIM), (2, seqlen, 1, _HEAD_DIM)
        return Check(f"RoPE, {name}", lambda api, q, k: api.apply_rope_(q.clone(), k.clone(), rope, positions), shapes)

    # Pseudo-random positions below 50, for each of M-RoPE's three axes.
    mrope_positions = torch.arange(3 * 2 * seqlen, device=device).view(3, 2, seqlen) * 7919 % 50
    position_ids = mrope_positions[0]
    angles = torch.arange(50, device=device)[:, None] * _make_rope().frequencies().to(device)
    cos, sin = angles.cos().float(), angles.sin().float()
    make_tables = functools.partial(fp.RopeTables, head_dim=_HEAD_DIM, pairing="half")
    per_token_tables = make_tables(*(table[position_ids].repeat(1, 1, 2) for table in (cos, sin)))
    return [
        make_check("half pairs", _make_rope()),
        make_check("interleaved pairs", _make_rope("interleaved"), position_ids),
        make_check("partial", _make_rope(rotary_dim=48)),
        make_check(f"position {_LARGE_POSITION:,}", _make_rope(), _LARGE_POSITION),
        *(
            make_check(name, _make_rope(scaling=scaling).at_length(5000 + seqlen), 5000)
            for name, scaling in make_example_scalings(_HEAD_DIM).items()
            if scaling
        ),
        make_check("M-RoPE in bands", _make_rope(sections=(16, 24, 24)), mrope_positions),
        make_check("M-RoPE cycled", _make_rope(sections=(24, 20, 20), cycled=True), mrope_positions),
        make_check("shared half-width tables", make_tables(cos, sin), position_ids),
        make_check("full-width tables for each row", per_token_tables),
        Check("RoPE, scores go by distance alone", _compute_shifted_scores, [(1, 8, 1, _HEAD_DIM)] * 2, backward=False),
        Check("sinusoidal, added", lambda api, x: api.add_sinusoidal_(x.clone(), _LARGE_POSITION), [(2, seqlen, 200)]),
        Check(
            "sinusoidal, table",
            lambda api, x: api.sinusoidal(40, 50, dtype=x.dtype, device=device),
            [(1,)],
            backward=False,
        ),
    ]


def _get_qkv_shapes(seqlen_q: int, seqlen_k: int, batch_size: int = 1, qk_head_dim: int = _HEAD_DIM) -> list[_Shape]:
    """Return the shapes of q, k and v, with two query heads and one KV head."""
    return [
        (batch_size, seqlen_q, 2, qk_head_dim),
        (batch_size, seqlen_k, 1, qk_head_dim),
        (batch_size, seqlen_k, 1, _HEAD_DIM),
    ]


def _attend_and_merge_halves(api: Api, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
    kv_halves = zip(k.chunk(2, 1), v.chunk(2, 1), strict=True)
    partial_results = [api.attention(q, k_half, v_half, return_lse=True) for k_half, v_half in kv_halves]
    outputs, lses = zip(*partial_results, strict=True)
    return api.merge_attention(list(outputs), list(lses))[0]


def _make_attention_checks(device: str, seqlen: int, slopes: Tensor) -> list[Check]:
    def make_check(name: str, shapes: Sequence[_Shape], **options: object) -> Check:
        return Check(f"attention, {name}", lambda api, q, k, v: api.attention(q, k, v, **options), shapes)

    def attend_with_sinks(api: Api, q: Tensor, k: Tensor, v: Tensor, sinks: Tensor) -> Tensor | Sequence[Tensor]:
        return api.attention(q, k, v, causal=True, softcap=5.0, sinks=sinks, return_lse=True)

    def attend_packed(api: Api, q: Tensor, k: Tensor, v: Tensor) -> Tensor:
        cu_seqlens = torch.tensor([0, 7, seqlen], dtype=torch.int32, device=device)
        return api.packed_attention(
            q[0], k[0], v[0], cu_seqlens, cu_seqlens, causal=True, rope=_make_rope(), alibi_slopes=slopes
        )

    key_indices = torch.arange(seqlen, device=device)
    key_mask = torch.stack([key_indices >= seqlen // 3, key_indices % 5 > 0])  # Left padding, and interior padding.
    square_shapes, short_seqlen = _get_qkv_shapes(seqlen, seqlen), seqlen // 4
    return [
        make_check("causal", square_shapes, causal=True),
        make_check("RoPE", square_shapes, causal=True, rope=_make_rope(), positions=_LARGE_POSITION),
        make_check("causal ALiBi", square_shapes, causal=True, alibi_slopes=slopes),
        make_check("symmetric ALiBi", _get_qkv_shapes(seqlen - 30, seqlen), alibi_slopes=slopes),
        make_check(
            "ALiBi tile pruning", _get_qkv_shapes(short_seqlen, _PRUNING_SEQLEN), causal=True, alibi_slopes=slopes
        ),
        make_check("window", square_shapes, window=(seqlen // 3, 5), alibi_slopes=slopes),
        make_check("key mask", _get_qkv_shapes(short_seqlen, seqlen, batch_size=2), causal=True, key_mask=key_mask),
        make_check("heads of 192 and 128", _get_qkv_shapes(short_seqlen, short_seqlen, qk_head_dim=192), causal=True),
        Check("attention, soft cap, sinks and LSE", attend_with_sinks, [*_get_qkv_shapes(short_seqlen, seqlen), (2,)]),
        Check("attention, packed", attend_packed, square_shapes),
        Check(
            "attention, merged from two halves",
            _attend_and_merge_halves,
            _get_qkv_shapes(short_seqlen, seqlen),
            backward=False,
        ),
    ]


def _round_to_fp8_exact(x: Tensor) -> Tensor:
    """Round `x` to values that are exact in fp8, also under per-token, per-head scales, which become powers of 2."""
    max_value = torch.finfo(_FP8_DTYPE).max / 128
    x = x.clamp(-max_value, max_value).to(_FP8_DTYPE).to(x.dtype)
    x[..., 0] = max_value
    x[:, ::2] *= 2  # Adjacent tokens get different scales, so that using the wrong one is detected.
    return x


def _make_cache_check(
    name: str, chunk_sizes: Sequence[int], cache_options: dict[str, Any], use_qk_norm: bool = False, **options: Any
) -> Check:
    """Append the first chunk to a KV cache, then attend with the others. The result must equal causal attention."""
    seqlen = sum(chunk_sizes)

    def attend_in_chunks(api: Api, q: Tensor, k: Tensor, v: Tensor, norm_weight: Tensor) -> Tensor:
        if "dtype" in cache_options:
            k, v = _round_to_fp8_exact(k), _round_to_fp8_exact(v)
        if isinstance(api, ReferenceApi):
            if use_qk_norm:
                q, k = (reference.rms_norm(x, norm_weight, 1e-6).to(x.dtype) for x in (q, k))
            return api.attention(q[:, chunk_sizes[0] :], k, v, causal=True, **options)
        cache = fp.KVCache(1, seqlen, 1, _HEAD_DIM, **{"dtype": q.dtype, "device": q.device, **cache_options})
        norm_options = {"q_norm": norm_weight, "k_norm": norm_weight} if use_qk_norm else {}
        first_chunk, *later_chunks = zip(*(x.split(list(chunk_sizes), dim=1) for x in (q, k, v)), strict=True)
        api.append_to_cache(*first_chunk, cache, rope=options.get("rope"), **norm_options)
        outputs = [api.cached_attention(*chunk, cache, **options, **norm_options) for chunk in later_chunks]
        return torch.cat(outputs, dim=1)

    return Check(f"cache, {name}", attend_in_chunks, [*_get_qkv_shapes(seqlen, seqlen), (_HEAD_DIM,)], backward=False)


@functools.cache
def get_checks(device: str) -> dict[str, Check]:
    """Return every check for `device`, by name."""
    # A GPU needs enough tiles to fill its pipeline stages. The interpreter has no pipeline, and is slow for each tile.
    seqlen = 700 if device == "cuda" else 140
    slopes = torch.tensor([0.25, 0.05], device=device)
    static_fp8_options = {"dtype": _FP8_DTYPE, "key_scale": 0.5, "value_scale": 0.25}
    cache_checks = [
        _make_cache_check("a chunk and steps with RoPE", (20, seqlen // 4, 1, 1), {}, rope=_make_rope()),
        _make_cache_check("paged, with a window", (40, 3, 1), {"page_size": 16}, window=(20, None), rope=_make_rope()),
        _make_cache_check("RMS norm", (9, 1), {}, use_qk_norm=True, rope=_make_rope()),
        _make_cache_check("fp8", (20, 1), {"dtype": _FP8_DTYPE}),
        _make_cache_check("fp8 with given scales", (20, 1), static_fp8_options),
        _make_cache_check("ALiBi tile pruning", (_PRUNING_SEQLEN, 1), {}, alibi_slopes=slopes),
    ]
    checks = itertools.chain(
        _make_encoding_checks(device, seqlen // 20), _make_attention_checks(device, seqlen, slopes), cache_checks
    )
    return {check.name: check for check in checks}
