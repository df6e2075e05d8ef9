"""The isolation probe: tests whether a model isolates packed documents, by running it on two short ones.

Each document's embeddings are set to NaN in turn. NaN survives any weight, 0 included, so no tolerance has to separate
a weak leak from rounding. Its token ids are varied too, since n-gram embeddings read them directly. The model leaks if
any element of its output depends on both documents.
"""

import contextlib
import gc
import threading
import weakref
from collections.abc import Callable, Iterator, Mapping
from typing import Any, NamedTuple

import torch
from torch import Tensor
from torch.nn import Module
from transformers import PreTrainedModel

from flashpos.core.torch_private import assume_constant_result
from flashpos.hf.attention import packed_sequences
from flashpos.hf.attention.packed_call import PackedCall, run_packed_call
from flashpos.hf.patching.model_forward import ModelForward
from flashpos.hf.transformers_private import get_forward_attribute

# A prime, so that no tensor broadcasts against another dimension by accident.
_PROBE_TOKENS = 31
# Larger buffers are weights or tables, not running statistics.
_MAX_RESTORED_ELEMENTS = 2**20
# For each model, the result of `_run_probe` by call signature and module state.
_probe_results: weakref.WeakKeyDictionary[Module, dict[object, str]] = weakref.WeakKeyDictionary()


class CallSignature(NamedTuple):
    """The properties of a call that can select a code path in the model."""

    input_name: str
    # The last dimension of embeddings, or 0 for token ids.
    input_width: int
    dtype: torch.dtype
    device: torch.device
    batch_size: int
    marker_names: tuple[str, ...]
    # The first dimension of 3-D position_ids, or 0.
    position_axes: int
    # 0 without an attention_mask.
    mask_ndim: int
    mask_dtype: torch.dtype
    is_causal: bool
    # Integer [batch, tokens] arguments, such as token_type_ids.
    per_token_names: tuple[str, ...]
    flags: tuple[tuple[str, bool], ...]


def find_document_leak(model: PreTrainedModel, signature: CallSignature) -> str:
    """Return why isolation is not established for such calls, or "" if it is."""
    if torch.compiler.is_compiling():
        return _find_leak_while_tracing(id(model), *signature)
    return _find_leak_cached(model, signature)


@assume_constant_result
def _find_leak_while_tracing(model_id: int, *signature: Any) -> str:
    """Look the model up by its id, since torch.compile passes only constants to such a function."""
    model = next((candidate for candidate in gc.get_objects() if id(candidate) == model_id), None)
    if model is None:
        return "it cannot be tested under torch.compile after gc.freeze()"
    return _find_leak_cached(model, CallSignature(*signature))


def _find_leak_cached(model: PreTrainedModel, signature: CallSignature) -> str:
    results = _probe_results.setdefault(model, {})
    module_states = tuple(
        (type(module), module.training, id(vars(module).get("forward"))) for module in model.modules()
    )
    key = signature, module_states
    if key not in results:
        try:
            results[key] = _run_probe(model, signature)
        except torch.OutOfMemoryError:
            raise
        except Exception as error:
            results[key] = f"a test call with two documents raised {type(error).__name__}: {error}"
    return results[key]


def _run_probe(model: PreTrainedModel, signature: CallSignature) -> str:
    """Run the model up to four times. Return the reason that isolation is not established, or "" if it is."""
    config = model.config.get_text_config()
    # RoBERTa's first two positions are reserved.
    max_positions = getattr(config, "max_position_embeddings", None) or 0
    num_tokens = max_positions - 2 if 4 <= max_positions < _PROBE_TOKENS + 2 else _PROBE_TOKENS
    # The boundaries are not multiples of common block sizes, and differ between the two rows.
    boundaries = torch.tensor([[num_tokens * 13 // 31 or 1], [num_tokens * 19 // 31]], device=signature.device)
    token_indices = torch.arange(num_tokens, device=signature.device)
    document_starts = (token_indices == boundaries)[: signature.batch_size]
    is_second_document = (token_indices >= boundaries)[: signature.batch_size]
    call = PackedCall(tuple(document_starts.shape), document_starts)
    kwargs = _build_kwargs(signature, document_starts)
    inputs, other_inputs = _build_inputs(model, signature, num_tokens)
    # For each document, a mask of the output elements that depend on it.
    dependence_masks, has_nan = [], False
    for nan_mask in (~is_second_document, is_second_document):
        if signature.input_width:
            variants = [inputs.masked_fill(nan_mask[..., None], torch.nan)]
        else:
            variants = [inputs, other_inputs.where(nan_mask, inputs)]
        outputs = []
        for variant in variants:
            with _preserve_state(model, signature.device), _fill_embeddings_with_nan(model, variant, nan_mask):
                output = run_packed_call(call, _get_forward(model), **{**kwargs, signature.input_name: variant})
                outputs.append(_flatten_output(output))
        has_nan = has_nan or bool(outputs[0].isnan().any())
        # NaN is not close to NaN. Both variants route the same tokens to each expert, so they round alike.
        dependence_masks.append(~outputs[0].isclose(outputs[-1], rtol=1e-5, atol=1e-6))
    if (dependence_masks[0] & dependence_masks[1]).any():
        return "it mixes them outside attention, as recurrent, convolutional and pooling layers do, or in its own mask"
    return "" if has_nan else "NaN in its token embeddings does not reach its output, so it cannot be tested"


def _get_forward(model: PreTrainedModel) -> Callable[..., object]:
    """Return `forward` without the hooks and wrappers that the user's call has already entered, except `patch`'s."""
    forward = vars(model).get(get_forward_attribute(model))
    return forward if isinstance(forward, ModelForward) else type(model).forward.__get__(model)


def _build_inputs(model: PreTrainedModel, signature: CallSignature, num_tokens: int) -> tuple[Tensor, Tensor]:
    """Return two different random inputs: token ids, or embeddings."""
    generator, shape = torch.Generator().manual_seed(0), (2, signature.batch_size, num_tokens)
    if signature.input_width:
        inputs = torch.randn(*shape, signature.input_width, generator=generator, device="cpu")
    else:
        # Special tokens are at either end of a vocabulary.
        quarter = model.config.get_text_config().vocab_size // 4
        inputs = quarter + torch.randint(quarter + 1, shape, generator=generator, device="cpu")
    first, second = inputs.to(signature.device, signature.dtype)
    return first, second


def _build_kwargs(signature: CallSignature, document_starts: Tensor) -> dict[str, object]:
    """Return the probe's keyword arguments, which mark the documents as DataCollatorWithFlattening does."""
    positions = packed_sequences.compute_document_positions(document_starts)
    document_ids = document_starts.cumsum(1)
    cu_seqlens = packed_sequences.compute_cu_seqlens(document_starts)
    max_length = int(cu_seqlens.diff().max())
    markers = {
        "position_ids": positions.expand(signature.position_axes, -1, -1) if signature.position_axes else positions,
        "seq_idx": document_ids.int(),
        "cu_seq_lens_q": cu_seqlens,
        "cu_seq_lens_k": cu_seqlens,
        "max_length_q": max_length,
        "max_length_k": max_length,
    }
    kwargs: dict[str, object] = dict(signature.flags)
    kwargs |= {name: markers[name] for name in signature.marker_names}
    kwargs |= {name: torch.zeros_like(positions) for name in signature.per_token_names}
    if signature.mask_ndim == 2:
        kwargs["attention_mask"] = torch.ones_like(document_starts, dtype=signature.mask_dtype)
    elif signature.mask_ndim == 4:
        is_visible = document_ids[:, None, :, None] == document_ids[:, None, None]
        is_visible = is_visible.tril() if signature.is_causal else is_visible
        mask = is_visible.to(signature.mask_dtype)
        kwargs["attention_mask"] = (1 - mask) * torch.finfo(mask.dtype).min if mask.is_floating_point() else mask
    return kwargs


def _flatten_output(output: object) -> Tensor:
    """Concatenate the output's float tensors. Omit caches and scalar losses, which cover all documents by design."""
    if isinstance(output, Mapping):
        output = tuple(output.values())
    values = output if isinstance(output, tuple) else (output,)
    tensors = [x for x in values if isinstance(x, Tensor) and x.is_floating_point() and x.ndim]
    return torch.cat([x.flatten().to(tensors[0].device, torch.float32) for x in tensors])


@contextlib.contextmanager
def _fill_embeddings_with_nan(model: PreTrainedModel, input_ids: Tensor, nan_mask: Tensor) -> Iterator[None]:
    """On this thread, make each embedding lookup of `input_ids` return NaN where `nan_mask` is True."""
    thread_id = threading.get_ident()

    def fill_with_nan(module: Module, args: tuple[object, ...], output: Tensor) -> Tensor:
        indices = args[0] if args and threading.get_ident() == thread_id else None
        if not isinstance(indices, Tensor) or not indices.to(input_ids.device).equal(input_ids):
            return output
        return output.masked_fill(nan_mask[..., None].to(output.device), torch.nan)

    with contextlib.ExitStack() as stack:
        for module in model.modules():
            if isinstance(module, torch.nn.Embedding):
                stack.enter_context(module.register_forward_hook(fill_with_nan))
        yield


@contextlib.contextmanager
def _preserve_state(model: PreTrainedModel, device: torch.device) -> Iterator[None]:
    """Restore the RNG state and the model's buffers on exit.

    The probe runs in the model's current mode, so dropout draws random numbers and running statistics get NaN.
    """
    saved_buffers = [
        (module, name, buffer, buffer.clone())
        for module in model.modules()
        for name, buffer in module.named_buffers(recurse=False)
        if buffer.numel() <= _MAX_RESTORED_ELEMENTS and not buffer.is_meta
    ]
    cuda_devices = {x.device for x in (*model.parameters(), torch.empty(0, device=device)) if x.is_cuda}
    with torch.no_grad(), torch.random.fork_rng(cuda_devices):
        try:
            yield
        finally:
            for module, name, buffer, values in saved_buffers:
                if not buffer.equal(values):
                    buffer.copy_(values)
                # Dynamic NTK's new frequencies are finite, and must stay consistent with its cached length.
                if (current_buffer := getattr(module, name)) is not buffer and not current_buffer.isfinite().all():
                    setattr(module, name, buffer)
            # Weights that autocast cast under no_grad would get no gradients in the user's call.
            torch.clear_autocast_cache()
