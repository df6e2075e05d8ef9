"""Passes packed documents to transformers' mask builders, which detect them only without a mask and a cache."""

from typing import Any

from torch import Tensor
from torch.nn.functional import pad
from transformers import Cache

from flashpos.hf.attention import packed_sequences
from flashpos.hf.attention.lazy_mask import ATTN_IMPLEMENTATION
from flashpos.hf.attention.packed_call import get_document_starts
from flashpos.hf.cache import get_cache_argument
from flashpos.hf.transformers_private import get_attention_implementation


def add_packed_sequences(arguments: dict[str, Any], result: tuple[Any, ...]) -> tuple[object, ...]:
    """Add the call's document ids to the result of transformers' mask preprocessing.

    Only that step receives both the model's own cache and the positions from which chunked attention counts.
    """
    config, embeddings, positions = arguments["config"], arguments["inputs_embeds"], arguments["position_ids"]
    cache = get_cache_argument(arguments)
    exits_early, attention_mask, document_ids, seqlen_q, seqlen_k, *_ = result
    if get_attention_implementation(config) != ATTN_IMPLEMENTATION or exits_early:
        return result
    if attention_mask is not None and not isinstance(attention_mask, Tensor):
        return result
    if isinstance(cache, Cache):
        packed_sequences.reject_packed_cache(cache)
    batch_size = len(embeddings)
    if (document_starts := get_document_starts(batch_size, seqlen_q)) is None:
        return result
    if isinstance(cache, Cache):
        packed_sequences.mark_cache_packed(cache, document_starts.any())
    if document_ids is not None or positions is None or positions.shape not in ((1, seqlen_q), (batch_size, seqlen_q)):
        return result
    document_ids = pad(document_starts.to(embeddings.device), (0, seqlen_k - seqlen_q)).cumsum(1)
    return exits_early, attention_mask, document_ids, *result[3:]
