"""The methods of generate() that `patch` replaces: for `hf.Cache`, length-dependent RoPE and CUDA graph replay."""

import functools
import inspect
import types
from collections.abc import Callable
from typing import Any

import torch
import transformers
from torch import Tensor
from transformers import GenerationConfig, GenerationMixin, PreTrainedModel
from transformers.cache_utils import DynamicLayer
from transformers.masking_utils import create_masks_for_generate

from flashpos.core.pickling import SerializableObject, State, store_function_as
from flashpos.hf.cache import get_cache_argument, prepare_cache
from flashpos.hf.cuda_graphs.graph_cache import GraphCache
from flashpos.hf.cuda_graphs.runner import activate_runner
from flashpos.hf.patching.architectures import ARCHITECTURES
from flashpos.hf.patching.attribute_edits import AttributeEdit
from flashpos.hf.patching.dynamic_rope import (
    FIXED_FREQUENCIES_HINT,
    get_dynamic_rotary_forward,
    get_ropes_at_length,
    is_cache_stale,
)
from flashpos.hf.patching.rotary import compute_sequence_length
from flashpos.hf.transformers_private import CANDIDATE_GENERATOR_METHOD, PREPARE_CACHE_METHOD
from flashpos.schemes.scalings import DynamicNTK


class GenerateWrapper(SerializableObject, stored_name="hf.generate"):
    """Replaces `model.generate`, and activates a `GraphRunner` for the decoder during each call."""

    def __init__(self, model: PreTrainedModel, decoder: PreTrainedModel, graph_cache: GraphCache) -> None:
        self.model, self.decoder, self.graph_cache = model, decoder, graph_cache
        # The instance's previous `generate`: a checkpoint's custom one, or another library's wrapper.
        self.wrapped_generate = vars(model).get("generate")

    def _export_state(self) -> State:
        return {
            "model": self.model,
            "decoder": self.decoder,
            "graph_cache": self.graph_cache,
            "wrapped_generate": self.wrapped_generate,
        }

    def _import_state(self, state: State) -> None:
        self.model, self.decoder = state["model"], state["decoder"]
        self.graph_cache, self.wrapped_generate = state["graph_cache"], state["wrapped_generate"]

    @property
    def __wrapped__(self) -> Callable[..., object]:
        return self.wrapped_generate or types.MethodType(type(self.model).generate, self.model)

    def __call__(self, *args: object, **kwargs: object) -> object:
        with activate_runner(self.decoder, self.graph_cache):
            return self.__wrapped__(*args, **kwargs)


class GenerationMethod(SerializableObject, stored_name="hf.generation_method"):
    """Replaces the model's method `name` with its entry in `_REPLACEMENT_METHODS`, and keeps its signature."""

    def __init__(self, name: str, model: PreTrainedModel, decoder: PreTrainedModel) -> None:
        self.name, self.model, self.decoder = name, model, decoder

    def _export_state(self) -> State:
        return {"name": self.name, "model": self.model, "decoder": self.decoder}

    def _import_state(self, state: State) -> None:
        GenerationMethod.__init__(self, state["name"], state["model"], state["decoder"])

    @property
    def __wrapped__(self) -> Callable[..., object]:
        return types.MethodType(getattr(type(self.model), self.name), self.model)

    def __call__(self, *args: object, **kwargs: object) -> object:
        return _REPLACEMENT_METHODS[self.name](self.model, self.decoder, *args, **kwargs)


def build_generation_edits(
    model: PreTrainedModel, decoder: PreTrainedModel, graph_cache: GraphCache
) -> list[AttributeEdit]:
    edits: list[AttributeEdit] = [
        (model, name, GenerationMethod(name, model, decoder)) for name in _REPLACEMENT_METHODS
    ]
    edits.append((model, "generate", GenerateWrapper(model, decoder, graph_cache)))
    if model.config.model_type == "bloom":
        # BLOOM's override defers the mask to the compiled step, which cannot rule out interior padding.
        edits.append((model, "create_masks_for_generate", create_masks_for_generate))
    if ARCHITECTURES[decoder.config.model_type].drops_kwargs:
        edits.append((model, "init_continuous_batching", _reject_continuous_batching))
    return edits


@store_function_as("hf_reject_continuous_batching")
def _reject_continuous_batching(*args: object, **kwargs: object) -> None:
    raise ValueError("BLOOM, MPT and Falcon do not support generate_batch, whose arguments they drop: use generate()")


def _validate_length_and_prepare_cache(
    model: PreTrainedModel,
    decoder: PreTrainedModel,
    generation_config: GenerationConfig,
    model_kwargs: dict[str, Any],
    generation_mode: object,
    batch_size: int,
    max_cache_length: int,
) -> None:
    """Reject, before the prefill, a generation that dynamic NTK would invalidate. Then create the cache."""
    rotary_forward, positions = get_dynamic_rotary_forward(decoder), model_kwargs.get("position_ids")
    if rotary_forward is not None and positions is not None and generation_config.use_cache is not False:
        prompt_length, max_new_tokens = compute_sequence_length(positions), generation_config.max_new_tokens
        num_decode_steps = max_new_tokens - 1 if max_new_tokens else max_cache_length - positions.shape[-1]
        max_length = prompt_length + num_decode_steps
        for rope in rotary_forward.get_dynamic_ropes().values():
            scaling = rope.scaling
            if isinstance(scaling, DynamicNTK) and num_decode_steps > 0 and max_length > scaling.trained_length:
                raise ValueError(
                    f"this generation can reach {max_length} tokens, and beyond {scaling.trained_length} dynamic NTK "
                    f"changes its frequencies at every step, which invalidates the cached keys: "
                    f"{FIXED_FREQUENCIES_HINT}, lower max_new_tokens, or pass use_cache=False"
                )
        # If the frequencies change within the prompt, a chunked prefill would have to recompute its earlier chunks.
        if get_ropes_at_length(rotary_forward, 0) != get_ropes_at_length(rotary_forward, prompt_length):
            generation_config.prefill_chunk_size = None
    prepare_cache(model, generation_config, model_kwargs, generation_mode, batch_size, max_cache_length)


@functools.cache
def _get_positional_parameters(prepare_inputs: Callable[..., object]) -> list[inspect.Parameter]:
    """Return the parameters after `input_ids` that can be positional. Their order differs between families."""
    parameters = inspect.signature(prepare_inputs).parameters.values()
    if any(parameter.kind is parameter.VAR_POSITIONAL for parameter in parameters):  # A subclass that forwards *args.
        return _get_positional_parameters(GenerationMixin.prepare_inputs_for_generation)
    return [parameter for parameter in parameters if parameter.kind is parameter.POSITIONAL_OR_KEYWORD][2:]


def _prepare_inputs_for_generation(
    model: PreTrainedModel,
    decoder: PreTrainedModel,
    input_ids: Tensor,
    *args: object,
    inputs_embeds: Tensor | None = None,
    **kwargs: Any,
) -> dict[str, object]:
    """Prepare one step. If its RoPE frequencies differ from the cached keys', make it a prefill of all tokens."""
    prepare_inputs = type(model).prepare_inputs_for_generation
    parameters = _get_positional_parameters(prepare_inputs)
    if len(args) > len(parameters):
        raise TypeError(
            f"prepare_inputs_for_generation takes at most {len(parameters) + 1} positional arguments, "
            f"got {len(args) + 1}"
        )
    named_args = {parameter.name: value for parameter, value in zip(parameters, args, strict=False)}
    kwargs = dict(**named_args, **kwargs)
    inputs_embeds = kwargs.pop("inputs_embeds", inputs_embeds)

    rotary_forward, cache = get_dynamic_rotary_forward(decoder), get_cache_argument(kwargs)
    positions, num_new_tokens = kwargs.get("position_ids"), kwargs.get("next_sequence_length")
    if rotary_forward and cache is not None and positions is not None and num_new_tokens:
        num_tokens = int(cache.get_seq_length()) + num_new_tokens
        # Without the inputs of all cached tokens the cache cannot be recomputed, and the decoder rejects the step.
        has_all_inputs = inputs_embeds is not None or input_ids.shape[1] == num_tokens
        can_recompute = has_all_inputs and positions.shape[-1] == num_tokens
        if can_recompute and is_cache_stale(cache, rotary_forward, compute_sequence_length(positions), num_new_tokens):
            _clear_cache(cache)
            kwargs["next_sequence_length"] = None
            if inputs_embeds is not None:
                num_generated = num_tokens - inputs_embeds.shape[1]
                generated_ids = input_ids[:, input_ids.shape[1] - num_generated :]
                inputs_embeds = torch.cat([inputs_embeds, model.get_input_embeddings()(generated_ids)], 1)
                kwargs["is_first_iteration"] = True

    # Skip two overrides. Phi-3's only drops the cache at the trained length, whether or not the frequencies change
    # there. BLOOM's, in transformers 5.17, only does what its `create_masks_for_generate` does in later versions.
    if prepare_inputs.__qualname__.startswith(("Phi3ForCausalLM.", "BloomForCausalLM.")):
        defaults = {parameter.name: parameter.default for parameter in parameters if parameter.default is not None}
        kwargs = defaults | kwargs
        prepare_inputs = GenerationMixin.prepare_inputs_for_generation
    return prepare_inputs(model, input_ids, inputs_embeds=inputs_embeds, **kwargs)


def _clear_cache(cache: transformers.Cache) -> None:
    for layer in cache.layers:
        if isinstance(layer, DynamicLayer):  # In transformers 5.17, its `reset` only zeroes the tensors.
            layer.keys, layer.values, layer.is_initialized = None, None, False
    cache.reset()


def _build_candidate_generator(model: PreTrainedModel, decoder: PreTrainedModel, **kwargs: Any) -> object:
    """Truncate speculative tokens where the RoPE frequencies change: one call verifies all of them with one set."""
    candidate_generator = getattr(type(model), CANDIDATE_GENERATOR_METHOD)(model, **kwargs)
    rotary_forward, positions = get_dynamic_rotary_forward(decoder), kwargs["model_kwargs"].get("position_ids")
    if rotary_forward is None or positions is None:
        return candidate_generator
    get_candidates = candidate_generator.get_candidates
    num_padding = kwargs["input_ids"].shape[1] - compute_sequence_length(positions)

    def get_truncated_candidates(input_ids: Tensor, *args: object, **kwargs: object) -> tuple[Tensor, Tensor | None]:
        candidate_ids, logits = get_candidates(input_ids, *args, **kwargs)
        start, end = input_ids.shape[1], candidate_ids.shape[1]
        current_ropes = get_ropes_at_length(rotary_forward, start - num_padding)
        while get_ropes_at_length(rotary_forward, end - num_padding) != current_ropes:
            end -= 1
        return candidate_ids[:, :end], None if logits is None or end == start else logits[:, : end - start]

    candidate_generator.get_candidates = get_truncated_candidates
    return candidate_generator


# Each takes the model and its decoder, and then the arguments of the method that it replaces.
_REPLACEMENT_METHODS: dict[str, Callable[..., object]] = {
    PREPARE_CACHE_METHOD: _validate_length_and_prepare_cache,
    "prepare_inputs_for_generation": _prepare_inputs_for_generation,
    CANDIDATE_GENERATOR_METHOD: _build_candidate_generator,
}
