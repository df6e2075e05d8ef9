"""flash-attn's `RotaryEmbedding`, on stacked QKV and KV tensors, and its `bert_padding` functions."""

import pytest
import torch

import flashpos as fp
from flashpos import compat, reference
from support import DEVICE, randn

ROPE = fp.Rope(16, pairing="interleaved", rotary_dim=8)
OFFSETS = torch.tensor([0, 7], device=DEVICE)
ATTENTION_MASK = torch.tensor([[0, 1, 1, 0], [1, 1, 1, 0]], device=DEVICE)


@pytest.mark.parametrize("layout", ["stacked", "gqa", "q and kv"])
@pytest.mark.parametrize(("is_leaf", "scale_base"), [(True, None), (False, 4.0)])
def test_rotary_embedding_rotates_q_and_k_in_place(kernels, layout, is_leaf, scale_base):
    source = randn(2, 5, 6, 16).requires_grad_()
    positions = OFFSETS[:, None] + torch.arange(5, device=DEVICE)
    xpos_decay = torch.ones(2, 5, 1, 16, device=DEVICE)
    if scale_base:
        pair_scales = (torch.arange(0, 8, 2, device=DEVICE) + 3.2) / 11.2
        xpos_decay[..., :8] = pair_scales.repeat_interleave(2) ** ((positions[..., None, None] - 6) / scale_base)
    q, k, v = source.split([4, 1, 1] if layout == "gqa" else 2, 2)
    expected_q = reference.rotate(q, ROPE, positions) * xpos_decay
    expected_k = reference.rotate(k, ROPE, positions) / xpos_decay
    expected = torch.cat([expected_q, expected_k, v], 2)
    grad_out = randn(2, 5, 6, 16)
    (expected_gradient,) = torch.autograd.grad(expected, source, grad_out)

    module = compat.RotaryEmbedding(8, interleaved=True, scale_base=scale_base, device=DEVICE)
    x = source if is_leaf else source * 1
    options = {"seqlen_offset": OFFSETS, "max_seqlen": 12}
    if layout == "q and kv":
        q, kv = module(x[:, :, :2], x[:, :, 2:].unflatten(2, (2, 2)), **options)
        actual = torch.cat([q, kv.flatten(2, 3)], 2)
    elif layout == "gqa":
        actual = module(x, num_heads_q=4, **options)
    else:
        actual = module(x.unflatten(2, (3, 2)), **options).flatten(2, 3)
    torch.testing.assert_close((actual, x.detach()), (expected.float(), expected.float()))
    torch.testing.assert_close(torch.autograd.grad(actual, source, grad_out)[0], expected_gradient)


def test_pad_input_inverts_unpad_input():
    x = randn(2, 4, 3).requires_grad_()
    tokens, indices, cu_seqlens, max_seqlen, seqused = compat.unpad_input(x, ATTENTION_MASK)
    assert indices.tolist() == [1, 2, 4, 5, 6]
    assert (cu_seqlens.tolist(), max_seqlen, seqused.tolist()) == ([0, 2, 5], 3, [2, 3])
    assert cu_seqlens.dtype == seqused.dtype == torch.int32
    padded = compat.pad_input(tokens, indices, 2, 4)
    assert torch.equal(padded, x * ATTENTION_MASK[..., None])
    assert torch.equal(torch.autograd.grad(padded.sum(), x)[0][..., 0], ATTENTION_MASK.float())


def test_unused_tokens_are_packed_but_not_counted_in_seqused():
    *_, cu_seqlens, max_seqlen, seqused = compat.unpad_input(randn(2, 4, 3), ATTENTION_MASK, 1 - ATTENTION_MASK)
    assert (cu_seqlens.tolist(), max_seqlen, seqused.tolist()) == ([0, 4, 8], 4, [2, 3])


def test_unpad_input_for_concatenated_sequences_splits_each_row():
    seqlens = torch.tensor([[1, 2, 0, 0], [2, 0, 0, 0]], device=DEVICE)
    _, indices, cu_seqlens, max_seqlen = compat.unpad_input_for_concatenated_sequences(randn(2, 4, 3), seqlens)
    assert (indices.tolist(), cu_seqlens.tolist(), max_seqlen) == ([0, 1, 2, 4, 5], [0, 1, 3, 5], 2)
