"""`flash_attn.bert_padding`: conversions between a padded batch and packed (variable-length) sequences."""

import torch
from torch import Tensor


def index_first_axis(input: Tensor, indices: Tensor) -> Tensor:
    """Gather rows, with gradients.

    Args:
        input: [rows, ...], of any dtype.
        indices: int32 or int64 [selected], each in [0, rows).

    Returns:
        `input[indices]`, [selected, ...].
    """
    return input.index_select(0, indices)


def index_put_first_axis(values: Tensor, indices: Tensor, first_axis_dim: int) -> Tensor:
    """Scatter rows into a tensor of zeros, with gradients.

    Args:
        values: [selected, ...], of any dtype.
        indices: Distinct integers [selected], each in [0, first_axis_dim).
        first_axis_dim: The number of rows of the result.

    Returns:
        [first_axis_dim, ...], with `values` in the rows `indices`.
    """
    return values.new_zeros(first_axis_dim, *values.shape[1:]).index_copy(0, indices.long(), values)


def _pack_tokens(hidden_states: Tensor, token_mask: Tensor, seqlens: Tensor) -> tuple[Tensor, Tensor, Tensor, int]:
    """Return the tokens in `token_mask`, their flat indices, `cu_seqlens` and `max_seqlen`."""
    indices = token_mask.flatten().nonzero()[:, 0]
    cu_seqlens = torch.nn.functional.pad(seqlens.cumsum(0, dtype=torch.int32), (1, 0))
    packed_tokens = index_first_axis(hidden_states.flatten(0, 1), indices)
    return packed_tokens, indices, cu_seqlens, int(seqlens.max())


def unpad_input(
    hidden_states: Tensor, attention_mask: Tensor, unused_mask: Tensor | None = None
) -> tuple[Tensor, Tensor, Tensor, int, Tensor]:
    """Pack the unmasked tokens of a padded batch. It synchronizes with the GPU.

    Args:
        hidden_states: [batch, seq, ...], of any dtype.
        attention_mask: Bool or integer [batch, seq]: 1 for a token, and 0 for padding.
        unused_mask: A mask of the same shape for further tokens, which are packed but not counted in `seqused`.

    Returns:
        The packed tokens [tokens, ...]; their int64 indices [tokens] in the flattened batch; `cu_seqlens`, int32
        [batch + 1]; `max_seqlen`, an int; and `seqused`, int32 [batch], the row sums of `attention_mask`.
    """
    token_mask = attention_mask if unused_mask is None else attention_mask + unused_mask
    seqlens = token_mask.sum(-1, dtype=torch.int32)
    used_seqlens = attention_mask.sum(-1, dtype=torch.int32)
    return *_pack_tokens(hidden_states, token_mask, seqlens), used_seqlens


def unpad_input_for_concatenated_sequences(
    hidden_states: Tensor, attention_mask_in_length: Tensor
) -> tuple[Tensor, Tensor, Tensor, int]:
    """Pack a batch whose rows each hold several sequences, followed by padding. It synchronizes with the GPU.

    Args:
        hidden_states: [batch, seq, ...], of any dtype.
        attention_mask_in_length: Integers [batch, seq]. Each row lists the lengths of its sequences, and then zeros.

    Returns:
        The packed tokens [tokens, ...]; their int64 indices [tokens] in the flattened batch; `cu_seqlens`, int32
        [sequences + 1]; and `max_seqlen`, an int.
    """
    seqlens = attention_mask_in_length
    token_mask = torch.arange(seqlens.shape[1], device=seqlens.device) < seqlens.sum(1, keepdim=True)
    return _pack_tokens(hidden_states, token_mask, seqlens[seqlens != 0])


def pad_input(hidden_states: Tensor, indices: Tensor, batch: int, seqlen: int) -> Tensor:
    """Restore the padded batch from the results of `unpad_input`.

    Args:
        hidden_states: The packed tokens [tokens, ...], of any dtype.
        indices: Integers [tokens]: each token's index in the flattened batch.
        batch: The batch size of the result.
        seqlen: The padded sequence length.

    Returns:
        [batch, seqlen, ...], with zeros for padding.
    """
    return index_put_first_axis(hidden_states, indices, batch * seqlen).unflatten(0, (batch, seqlen))
