"""Parsing of transformers' mask functions, which it composes from a few closures, into mask specifications."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from torch import Tensor
from torch.nn.functional import pad
from transformers import PreTrainedConfig, masking_utils

from flashpos.hf.host_sync import raise_if
from flashpos.hf.transformers_private import inspect_mask_closure

# Maps (batch index, head index, query index, key index) to True where the key is visible to the query.
MaskFunction = Callable[..., Tensor]

NON_CAUSAL_MASK_MESSAGE = (
    "this call's mask lets some tokens see later ones, as Gemma 3's bidirectional image blocks do, which flashpos does "
    "not support: use another attn_implementation"
)
# True if torch.compile can trace `inspect_mask_closure`.
COMPILER_READS_CLOSURES = torch.__version__ >= "2.14"


class MaskSpec(NamedTuple):
    """A mask that the kernels support, excluding padding."""

    causal: bool = False
    # The number of visible keys before and after the query's position. None is unlimited.
    window_left: int | None = None
    window_right: int | None = None
    # Each maps key indices to segment ids, integers [batch, seqlen_k]. A segment is a document or an attention chunk.
    # A key is visible only if every function gives it the same id as the query.
    segment_id_functions: tuple[Callable[[Tensor], Tensor], ...] = ()
    is_chunked: bool = False


def _intersect_windows(first: int | None, second: int | None) -> int | None:
    if first is None:
        return second
    return first if second is None else min(first, second)


def _intersect_specs(first: MaskSpec, second: MaskSpec) -> MaskSpec:
    return MaskSpec(
        causal=first.causal or second.causal,
        window_left=_intersect_windows(first.window_left, second.window_left),
        window_right=_intersect_windows(first.window_right, second.window_right),
        segment_id_functions=first.segment_id_functions + second.segment_id_functions,
        is_chunked=first.is_chunked or second.is_chunked,
    )


def parse_mask_function(mask_function: MaskFunction) -> MaskSpec | None:
    """Return the equivalent specification, or None if there is none or the function is model-specific."""
    if mask_function is masking_utils.causal_mask_function:
        return MaskSpec(causal=True)
    if mask_function is masking_utils.bidirectional_mask_function:
        return MaskSpec()
    match inspect_mask_closure(mask_function):
        case "and_masks", {"mask_functions": operands}:
            spec: MaskSpec | None = MaskSpec()
            for operand_spec in map(parse_mask_function, operands):
                spec = None if spec is None or operand_spec is None else _intersect_specs(spec, operand_spec)
            return spec
        case "or_masks", {"mask_functions": (base_function, overlay)} if _is_empty_block_overlay(overlay):
            return parse_mask_function(base_function)
        case "sliding_window_overlay", {"sliding_window": sliding_window}:
            return MaskSpec(window_left=sliding_window - 1)
        case "sliding_window_bidirectional_overlay", {"sliding_window": sliding_window}:
            return MaskSpec(window_left=sliding_window, window_right=sliding_window)
        case "chunked_overlay", {"chunk_size": chunk_size, "left_padding": left_padding}:
            return MaskSpec(
                segment_id_functions=(lambda key_indices: (key_indices - left_padding[:, None]) // chunk_size,),
                is_chunked=True,
            )
        case "packed_sequence_mask_function", {"packed_sequence_mask": document_ids}:
            return MaskSpec(segment_id_functions=(lambda key_indices: document_ids,))
        case "remap_positions_for_packed_sequence", {"mask_function": inner_function, "position_ids": positions}:
            # Within a document, position differences equal index differences, so only chunk boundaries change.
            if (spec := parse_mask_function(inner_function)) is not None:
                remapped_functions = tuple(
                    lambda key_indices, compute_segment_ids=compute_segment_ids: compute_segment_ids(positions)
                    for compute_segment_ids in spec.segment_id_functions
                )
                return spec._replace(segment_id_functions=remapped_functions)
    return None


def _is_empty_block_overlay(mask_function: MaskFunction) -> bool:
    """Return True for an overlay of bidirectional blocks, and raise ValueError if a block has several tokens.

    Multimodal models add this overlay to every call, including calls without images.
    """
    factory_name, variables = inspect_mask_closure(mask_function)
    if factory_name != "blockwise_overlay":
        return False
    block_ids = variables["block_sequence_ids"].sort(1).values  # Negative for text tokens.
    is_repeated = (block_ids[:, 1:] == block_ids[:, :-1]) & (block_ids[:, 1:] >= 0)
    raise_if(is_repeated.any(), NON_CAUSAL_MASK_MESSAGE)
    return True


def probe_mask_function(
    mask_function: MaskFunction,
    sliding_window: int | None,
    config: PreTrainedConfig,
    query_slots: Tensor,
    batch_size: int,
) -> MaskSpec:
    """Return the specification of a Gemma 3 mask, by evaluating `mask_function` on three diagonals.

    This replaces `parse_mask_function` where torch.compile cannot inspect a closure, as in torch 2.11.
    `sliding_window` is the window that the mask is expected to have.
    """
    batch_indices = torch.arange(batch_size, device=query_slots.device)[:, None]
    head_index = batch_indices.new_zeros(())
    slots = query_slots[1:].expand(batch_size, -1)
    is_next_visible = mask_function(batch_indices, head_index, slots - 1, slots)
    raise_if(is_next_visible.any(), NON_CAUSAL_MASK_MESSAGE)
    is_previous_visible = mask_function(batch_indices, head_index, slots, slots - 1)
    document_ids = pad(~is_previous_visible, (1, 0)).cumsum(1)
    # Within a document, a key at this distance must be visible exactly if the mask has no window.
    if (distance := config.sliding_window) < len(query_slots):
        is_same_document = document_ids[:, distance:] == document_ids[:, :-distance]
        query_indices = query_slots[distance:].expand(batch_size, -1)
        key_indices = query_slots[:-distance].expand(batch_size, -1)
        is_visible = mask_function(batch_indices, head_index, query_indices, key_indices)
        raise_if(
            ((is_visible != (sliding_window is None)) & is_same_document).any(),
            "compiling this mask's sliding window requires torch 2.14 or later",
        )
    window_left = sliding_window and sliding_window - 1
    return MaskSpec(causal=True, window_left=window_left, segment_id_functions=(lambda key_indices: document_ids,))


def compute_segment_starts(spec: MaskSpec, kv_offset: int, seqlen_k: int, device: torch.device) -> Tensor | None:
    """Return bool [batch, seqlen_k], True at each key after a row's first that starts a segment.

    Return None if `spec` has no segments.
    """
    key_indices = torch.arange(kv_offset, kv_offset + seqlen_k, device=device)[None]
    segment_starts = None
    for compute_segment_ids in spec.segment_id_functions:
        id_changes = pad(compute_segment_ids(key_indices).to(device).diff() != 0, (1, 0))
        segment_starts = id_changes if segment_starts is None else segment_starts | id_changes
    return segment_starts
