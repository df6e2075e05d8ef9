"""Invalid input raises an error that names the cause, before anything is written."""

import math

import pytest
import torch

import flashpos as fp

ROPE = fp.Rope(16, pairing="half")
DYNAMIC_ROPE = fp.Rope(16, pairing="half", scaling=fp.DynamicNTK(2, 2))
TABLE = torch.ones(8, 8)


def make_tables(cos=TABLE, **options):
    return fp.RopeTables(cos, cos, **{"head_dim": 16, "pairing": "half", **options})


def make_cache(**options):
    return fp.KVCache(2, 16, 2, 16, **options)


def make_inference_tensor(x):
    with torch.inference_mode():
        return x.clone()


CU_SEQLENS = torch.tensor([0, 4], dtype=torch.int32)
# The expected message pattern of each invalid call. q is [2, 4, 4, 16] and k is [2, 4, 2, 16].
INVALID_CALLS = {
    "pairing must be": lambda q, k: fp.Rope(16, pairing="neox"),
    "missing 1 required keyword-only argument: 'pairing'": lambda q, k: fp.Rope(16),
    "must be even.*rotary_dim=7": lambda q, k: fp.Rope(16, pairing="half", rotary_dim=7),
    "rotary_dim must be at most": lambda q, k: fp.Rope(16, pairing="half", rotary_dim=18),
    "base must be above 0": lambda q, k: fp.Rope(16, pairing="half", base=0),
    "scaling must be": lambda q, k: fp.Rope(16, pairing="half", scaling="yarn"),
    "sections must be": lambda q, k: fp.Rope(16, pairing="half", sections=(4, 4, 4)),
    "num_heads must be at least 1": lambda q, k: fp.alibi_slopes(0),
    "num_heads must be at most": lambda q, k: fp.alibi_slopes(10**10),
    "an integer of 1329 bits": lambda q, k: fp.attention(q, k, k, scale=10**400),
    "q must be a tensor": lambda q, k: fp.apply_rope_(q.numpy(), k, ROPE),
    "q's dtype must be.*float64": lambda q, k: fp.apply_rope_(q.double(), k, ROPE),
    "k's dtype must be": lambda q, k: fp.apply_rope_(q, k.half(), ROPE),
    "k must be on cpu": lambda q, k: fp.apply_rope_(q, k.to("meta"), ROPE),
    r"q must be \[batch": lambda q, k: fp.apply_rope_(q[0, 0], None, ROPE),
    "k must have q's shape": lambda q, k: fp.apply_rope_(q, k[:, :3], ROPE),
    "rope must be": lambda q, k: fp.apply_rope_(q, k, (TABLE, TABLE)),
    "rope.head_dim must equal": lambda q, k: fp.apply_rope_(q, k, fp.Rope(8, pairing="half")),
    "positions must be None": lambda q, k: fp.apply_rope_(q, k, ROPE, 1.5),
    "positions's dtype": lambda q, k: fp.apply_rope_(q, k, ROPE, torch.arange(4.0)),
    "positions must have shape": lambda q, k: fp.apply_rope_(q, k, ROPE, torch.arange(5)),
    "M-RoPE": lambda q, k: fp.apply_rope_(q, k, ROPE, torch.zeros(3, 2, 4, dtype=torch.long)),
    "tensor of positions.*at_length": lambda q, k: fp.apply_rope_(q, k, DYNAMIC_ROPE, torch.arange(4)),
    "cos must be": lambda q, k: make_tables(TABLE[:, :5]),
    "batch of 1 or 2": lambda q, k: fp.apply_rope_(q, k, make_tables(TABLE.expand(3, 8, 8))),
    "cos requires gradients": lambda q, k: fp.apply_rope_(q, k, make_tables(TABLE.clone().requires_grad_())),
    "k overlaps itself": lambda q, k: fp.apply_rope_(q, k[:1].expand(2, -1, -1, -1), ROPE),
    "q overlaps itself": lambda q, k: fp.apply_rope_(q.as_strided((2, 4, 2, 16), (256, 24, 16, 1)), k, ROPE),
    "q and k overlap": lambda q, k: fp.apply_rope_(q[:, :, :3], q[:, :, 2:], ROPE),
    "k is a leaf": lambda q, k: fp.apply_rope_(q, k.requires_grad_(), ROPE),
    "or a view of one": lambda q, k: fp.apply_rope_(q, k.requires_grad_()[:, :, :1], ROPE),
    "k is a view from split": lambda q, k: fp.apply_rope_(q, (k.requires_grad_() * 1).split(1, 2)[0], ROPE),
    "k is an inference tensor": lambda q, k: fp.apply_rope_(q, make_inference_tensor(k), ROPE),
    r"x must be \[batch, seq, dim\]": lambda q, k: fp.add_sinusoidal_(q),
    "x overlaps itself": lambda q, k: fp.add_sinusoidal_(q[:1, :, 0].expand(2, -1, -1)),
    "x is a leaf": lambda q, k: fp.add_sinusoidal_(q.requires_grad_()[0]),
    "dtype must be": lambda q, k: fp.sinusoidal(4, 4, dtype=torch.int32),
    "q, k and v must be": lambda q, k: fp.attention(q[0], k[0], k[0]),
    "k must have the batch and head size": lambda q, k: fp.attention(q, k[:1], k[:1]),
    "v must have k's shape": lambda q, k: fp.attention(q, k, k[:, :3]),
    "multiple of k's": lambda q, k: fp.attention(q[:, :, :3], k, k),
    "must be 1 to 256": lambda q, k: fp.attention(q, k, k.repeat(1, 1, 1, 17)),
    "causal must be True or False": lambda q, k: fp.attention(q, k, k, causal="no"),
    "scale must be finite": lambda q, k: fp.attention(q, k, k, scale=math.nan),
    "scale must be a number": lambda q, k: fp.attention(q, k, k, scale=torch.ones(())),
    "scale must lie within": lambda q, k: fp.attention(q, k, k, scale=-1e39),
    "softcap must lie from": lambda q, k: fp.attention(q, k, k, softcap=1e-45),
    "scale / softcap must be at most": lambda q, k: fp.attention(q, k, k, scale=1e20, softcap=1e-20),
    "norm_eps must lie from": lambda q, k: fp.cached_attention(
        q, k, k, make_cache(), q_norm=q[0, 0, 0], norm_eps=1e-50
    ),
    "value_scale must lie from": lambda q, k: make_cache(dtype=torch.float8_e4m3fn, value_scale=1e39),
    "slopes must lie within": lambda q, k: fp.nn.Attention(16, 1, alibi=[1e39]),
    "keys must have shape": lambda q, k: setattr(make_cache(), "keys", k),
    "lengths's dtype": lambda q, k: setattr(make_cache(), "lengths", torch.zeros(2, dtype=torch.int64)),
    "softcap must be above 0": lambda q, k: fp.attention(q, k, k, softcap=0.0),
    "window.*at least 0, got -1": lambda q, k: fp.attention(q, k, k, window=(-1, 0)),
    "window must be": lambda q, k: fp.attention(q, k, k, window=4),
    "alibi_slopes must have shape": lambda q, k: fp.attention(q, k, k, alibi_slopes=fp.alibi_slopes(2)),
    "alibi_slopes's dtype": lambda q, k: fp.attention(q, k, k, alibi_slopes=fp.alibi_slopes(4).bfloat16()),
    "sinks must have shape": lambda q, k: fp.attention(q, k, k, sinks=torch.ones(2)),
    "key_mask's dtype": lambda q, k: fp.attention(q, k, k, key_mask=torch.ones(2, 4)),
    "key_mask must have shape": lambda q, k: fp.attention(q, k, k, key_mask=torch.ones(2, 1, 4, 4) > 0),
    "key_lengths must lie": lambda q, k: fp.attention(q, k, k, key_lengths=torch.tensor([1, 5])),
    "positions needs rope": lambda q, k: fp.attention(q, k, k, positions=3),
    "no more queries than keys": lambda q, k: fp.attention(q, k[:, :2], k[:, :2], rope=ROPE, positions=3),
    "cu_seqlens_q's dtype": lambda q, k: fp.packed_attention(q[0], k[0], k[0], CU_SEQLENS.float(), CU_SEQLENS),
    "cu_seqlens_k must have shape": lambda q, k: fp.packed_attention(q[0], k[0], k[0], CU_SEQLENS, CU_SEQLENS[:1]),
    "cu_seqlens.*at_length": lambda q, k: fp.packed_attention(
        q[0], k[0], k[0], CU_SEQLENS, CU_SEQLENS, rope=DYNAMIC_ROPE
    ),
    "same length": lambda q, k: fp.merge_attention([q, q], [q[..., 0]]),
    r"lses\[0\] must have shape": lambda q, k: fp.merge_attention([k], [k[..., 0]]),
    "page_size must be a multiple of 16": lambda q, k: make_cache(page_size=8),
    "need a page_size": lambda q, k: make_cache(num_pages=8),
    "block_table must have shape": lambda q, k: make_cache(page_size=16, block_table=CU_SEQLENS[None]),
    "key_scale and value_scale need": lambda q, k: make_cache(key_scale=2),
    "cache must be": lambda q, k: fp.cached_attention(q, k, k, (k, k)),
    "must be the cache's": lambda q, k: fp.cached_attention(q, k, k, make_cache(dtype=torch.float16)),
    "k must have shape": lambda q, k: fp.cached_attention(q, k[:, :1], k[:, :1], make_cache()),
    "k requires gradients": lambda q, k: fp.cached_attention(q, k.requires_grad_(), k, make_cache()),
    "new_lengths must be at most 4": lambda q, k: fp.cached_attention(q, k, k, make_cache(), new_lengths=[5, 1]),
    "one entry for each of the 2": lambda q, k: fp.cached_attention(q, k, k, make_cache(), new_lengths=[1]),
    "q_norm must have shape": lambda q, k: fp.cached_attention(q, k, k, make_cache(), q_norm=torch.ones(4)),
    "the cache's 16 rows": lambda q, k: fp.cached_attention(q, k, k, make_cache(), rope=make_tables()),
    "indices must be at most 1": lambda q, k: make_cache().reorder([0, 2]),
    "sequences must be at most 1": lambda q, k: make_cache().reset([2]),
    "lengths must be at least 0": lambda q, k: make_cache().truncate(-1),
    "engine's pages": lambda q, k: make_cache(page_size=16, block_table=CU_SEQLENS[:, None]).reorder([0, 0]),
}


@pytest.mark.parametrize("message", INVALID_CALLS)
def test_invalid_call_raises_with_its_cause_and_writes_nothing(message):
    q, k = torch.randn(2, 4, 4, 16), torch.randn(2, 4, 2, 16)
    # Fill the call cache with valid calls of these layouts: a cache hit must not skip the validation of an invalid one.
    for _ in range(2):
        fp.apply_rope_(q, k, ROPE)
        fp.attention(q, k, k)
        fp.cached_attention(q, k, k, make_cache())
    before = q.clone(), k.clone()
    with pytest.raises((ValueError, TypeError), match=message):
        INVALID_CALLS[message](q, k)
    assert all(map(torch.equal, (q, k), before))


def test_unknown_backend_raises(monkeypatch):
    monkeypatch.setenv("FLASHPOS_BACKEND", "cuda")
    with pytest.raises(ValueError, match="FLASHPOS_BACKEND"):
        fp.sinusoidal(2, 2, device="cpu")


@pytest.mark.skipif(torch.cuda.is_available(), reason="only the interpreter rejects bf16")
def test_interpreter_rejects_bf16(monkeypatch):
    monkeypatch.setenv("FLASHPOS_BACKEND", "triton")
    with pytest.raises(TypeError, match="bfloat16"):
        fp.apply_rope_(torch.ones(1, 1, 1, 16, dtype=torch.bfloat16), None, ROPE)


def test_overlap_offset_and_inference_mode_are_validated_on_a_cached_layout():
    fused_qk, tables = torch.randn(1, 4, 4, 16), make_tables()
    for _ in range(2):
        fp.apply_rope_(fused_qk[:, :, :2], fused_qk[:, :, 2:], tables, 4)
    with pytest.raises(ValueError, match="overlap"):
        fp.apply_rope_(fused_qk[:, :, :2], fused_qk[:, :, 1:3], tables, 4)
    with pytest.raises(ValueError, match="8 rows"):
        fp.apply_rope_(fused_qk[:, :, :2], fused_qk[:, :, 2:], tables, 5)
    with pytest.raises(ValueError, match="inference tensor"):
        fp.apply_rope_(fused_qk[:, :, :2], make_inference_tensor(fused_qk)[:, :, 2:], tables, 4)
