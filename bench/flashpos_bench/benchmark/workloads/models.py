"""Workloads on modules with random weights: `flashpos.nn.Attention`, and patched and unpatched transformers models.

The implementation name "stock" denotes the unpatched model.
"""

import copy
import functools
import inspect
import math
from collections.abc import Callable, Sequence
from typing import TYPE_CHECKING, ClassVar

import torch
from torch import Tensor

import flashpos as fp
from flashpos_bench.benchmark.case import Case
from flashpos_bench.benchmark.timing import MAX_ITERATIONS
from flashpos_bench.benchmark.workloads.base import (
    ImplementationSpec,
    Inputs,
    StepFunction,
    Workload,
    map_inputs,
    run_in_fp32,
)

if TYPE_CHECKING:
    from transformers import Cache, PreTrainedModel

# Short, because unpatched BLOOM rounds its ALiBi bias to the model's dtype and is inaccurate on a long prompt.
_VALIDATION_SEQLEN = 40
_MODULE_HIDDEN_SIZE = 512
# Prefill is chunked because unpatched attention materializes the scores, which do not fit for a long prompt.
_PREFILL_CHUNK_SIZE = 512
# Inductor warms up in the first call and captures its CUDA graph in the second.
_WARMUP_CALL_COUNT = 2
_MAX_NEW_TOKENS = 128
# One token from prefill, and one for each CUDA graph replay that flashpos validates against the eager step.
_TOKENS_TO_VALIDATE_GRAPH = 3


class AttentionModuleWorkload(Workload):
    """`flashpos.nn.Attention`. The argument is the hidden states."""

    def _make_module(self) -> torch.nn.Module:
        """Create the module from a fixed seed, so that the implementation and its reference have equal weights."""
        case = self.case
        options = {"kv_heads": case.num_kv_heads, "head_dim": case.head_dim, "rope": self.rope, "alibi": case.alibi}
        with torch.random.fork_rng(devices=[]):
            torch.default_generator.manual_seed(0)
            module = fp.nn.Attention(_MODULE_HIDDEN_SIZE, case.num_heads, causal=True, **options)
        return module.to(self.dtype).requires_grad_(False)

    def make_inputs(self) -> Inputs:
        shape = self.case.batch_size, self.case.size, _MODULE_HIDDEN_SIZE
        hidden_states = self.make_random_tensor(*shape)
        return Inputs((hidden_states,), (self.make_random_tensor(*shape),) if self.case.backward else ())

    def prepare_validation(self, inputs: Inputs) -> tuple[Inputs, Sequence[Tensor]]:
        """Use the same module, in fp32 on the CPU, as the reference."""
        short_inputs = map_inputs(lambda x: x[:, :_VALIDATION_SEQLEN].contiguous(), inputs)
        cpu_inputs = map_inputs(lambda x: x.cpu(), short_inputs)
        expected = run_in_fp32(self._make_module().float(), cpu_inputs, self.case.backward)
        return short_inputs, [tensor.to(self.device) for tensor in expected]

    implementations: ClassVar = {"flashpos": ImplementationSpec(lambda self: self._make_module().to(self.device))}


class ModelPrefillWorkload(Workload):
    """A forward pass of a transformers model without a cache. The argument is `input_ids`."""

    supports_cuda_graphs = False
    # Rounding errors accumulate over the layers. Uncorrelated logits would have a relative error of 1.4.
    tolerances: ClassVar = {"bfloat16": 0.15, "float16": 2e-2, "float32": 1e-3}

    @functools.cached_property
    def unpatched_model(self) -> "PreTrainedModel":
        import transformers

        case = self.case
        config_fields = {
            "hidden_size": case.num_heads * case.head_dim,
            "num_attention_heads": case.num_heads,
            "num_key_value_heads": case.num_kv_heads,
            "head_dim": case.head_dim,
            **dict(case.model_config),
        }
        config = transformers.AutoConfig.for_model(config_fields.pop("model_type"), **config_fields)
        with torch.device(self.device):
            model = transformers.AutoModelForCausalLM.from_config(config, dtype=self.dtype)
        return model.eval().requires_grad_(False)

    def get_model(self, patched: bool) -> "PreTrainedModel":
        """Return the unpatched model, or a new patched copy that shares its weights."""
        deepcopy_memo = {id(weight): weight for weight in self.unpatched_model.parameters()}
        return fp.hf.patch(copy.deepcopy(self.unpatched_model, deepcopy_memo)) if patched else self.unpatched_model

    def compile_flashpos(self, step: StepFunction) -> StepFunction:
        return self.compile(step, fullgraph=False)

    def make_inputs(self) -> Inputs:
        shape = self.case.batch_size, self.case.size
        return Inputs((torch.randint(self.unpatched_model.config.vocab_size, shape, device=self.device),))

    def prepare_validation(self, inputs: Inputs) -> tuple[Inputs, Sequence[Tensor]]:
        """Expect the last logits of the unpatched model's prefill, in the subclasses too."""
        input_ids = inputs.arguments[0][:, :_VALIDATION_SEQLEN].contiguous()
        return Inputs((input_ids,)), [ModelPrefillWorkload.build_step(self, patched=False)(input_ids)]

    def build_step(self, patched: bool) -> StepFunction:
        model = self.get_model(patched)
        return lambda input_ids: model(input_ids, use_cache=False, logits_to_keep=1).logits

    implementations: ClassVar = {
        "flashpos": ImplementationSpec(lambda self: self.build_step(patched=True)),
        "stock": ImplementationSpec(lambda self: self.build_step(patched=False), needs_compilation=False),
    }


def _make_forward_kwargs(model: "PreTrainedModel", cache: "Cache", **extra_kwargs: object) -> dict[str, object]:
    """Return the keyword arguments for a forward pass of `model` on `cache`."""
    cache_keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    return {cache_keyword: cache, "use_cache": True, "logits_to_keep": 1, **extra_kwargs}


def _prefill_cache(model: "PreTrainedModel", input_ids: Tensor, forward_kwargs: dict[str, object]) -> None:
    """Run all tokens except the last through `model`, in chunks."""
    if input_ids.shape[1] > 1:
        for chunk in input_ids[:, :-1].split(_PREFILL_CHUNK_SIZE, dim=1):
            model(chunk, **forward_kwargs)


class ModelDecodeWorkload(ModelPrefillWorkload):
    """A decode step on the last token of `input_ids`. The first call at each length prefills the other tokens."""

    def __init__(self, case: Case, device: str, uninitialized: bool) -> None:
        super().__init__(case, device, uninitialized)
        # A callback is added only after a successful prefill, so that one implementation's failure affects no other.
        self._reset_callbacks: set[Callable[[], None]] = set()

    def count_tokens(self) -> int:
        return self.case.batch_size

    def reset_inputs(self, inputs: Inputs) -> None:
        for callback in self._reset_callbacks:
            callback()

    def build_step(self, patched: bool) -> StepFunction:
        import transformers

        model = self.get_model(patched)
        kwargs_by_seqlen: dict[int, dict[str, object]] = {}

        def truncate_cache(cache: "Cache", seqlen: int) -> None:
            if (appended_count := cache.get_seq_length() - seqlen + 1) > 0:
                cache.crop(-appended_count)

        def run_decode_step(input_ids: Tensor) -> Tensor:
            if (seqlen := input_ids.shape[1]) not in kwargs_by_seqlen:
                cache = fp.hf.Cache() if patched else transformers.DynamicCache(config=model.config)
                forward_kwargs = _make_forward_kwargs(model, cache)
                _prefill_cache(model, input_ids, forward_kwargs)
                kwargs_by_seqlen[seqlen] = forward_kwargs
                self._reset_callbacks.add(functools.partial(truncate_cache, cache, seqlen))
            return model(input_ids[:, -1:], **kwargs_by_seqlen[seqlen]).logits

        return run_decode_step

    def build_static_cache_step(self) -> StepFunction:
        """Build the step as `generate` runs it on a StaticCache: eager prefill, then compiled CUDA graph replays."""
        import transformers

        model, capacity = self.unpatched_model, self.case.size + MAX_ITERATIONS
        # Validation and timing share one cache, so that the validated compiled code is the code that is timed.
        cache = transformers.StaticCache(config=model.config, max_cache_len=capacity)
        # BLOOM takes the length of its ALiBi bias from attention_mask. The causal mask excludes the unwritten slots.
        attention_mask = torch.ones(self.case.batch_size, capacity, dtype=torch.long, device=self.device)
        forward_kwargs = _make_forward_kwargs(model, cache, attention_mask=attention_mask)
        compiled_forward = self.compile(
            lambda token_ids: model(token_ids, **forward_kwargs).logits, fullgraph=False, mode="reduce-overhead"
        )
        seqlen = 0

        def truncate_cache() -> None:
            for layer in cache.layers:
                layer.cumulative_length.fill_(seqlen - 1)

        def run_decode_step(input_ids: Tensor) -> Tensor:
            nonlocal seqlen
            # A slice would have different strides in validation and in timing, which would cause a recompilation.
            last_token_ids = input_ids[:, -1:].clone(memory_format=torch.contiguous_format)
            if seqlen != input_ids.shape[1]:
                cache.reset()
                _prefill_cache(model, input_ids, forward_kwargs)
                seqlen = input_ids.shape[1]
                for _ in range(_WARMUP_CALL_COUNT):
                    compiled_forward(last_token_ids)
                    truncate_cache()
                self._reset_callbacks.add(truncate_cache)
            return compiled_forward(last_token_ids)

        return run_decode_step

    implementations: ClassVar = ModelPrefillWorkload.implementations | {
        "stock, static cache, compiled": ImplementationSpec(build_static_cache_step)
    }


class ModelGenerateWorkload(ModelPrefillWorkload):
    """A whole `generate()` call, forced to emit the last tokens of `input_ids` so that its logits have a reference."""

    def _count_new_tokens(self, seqlen: int) -> int:
        return min(_MAX_NEW_TOKENS, seqlen // 2)

    def count_tokens(self) -> int:
        return self.case.batch_size * self._count_new_tokens(self.case.size)

    def build_generate(self, model: "PreTrainedModel", **extra_kwargs: object) -> StepFunction:
        """Build a step that calls `model.generate` and returns the logits of its last decode step."""

        def run_generate(input_ids: Tensor) -> Tensor:
            new_token_count = self._count_new_tokens(input_ids.shape[1])
            last_logits: list[Tensor] = []

            def force_next_token(generated_ids: Tensor, scores: Tensor) -> Tensor:
                last_logits[:] = [scores]
                return scores.scatter(1, input_ids[:, generated_ids.shape[1] % input_ids.shape[1], None], math.inf)

            prompt_ids = input_ids[:, : input_ids.shape[1] - new_token_count + 1]
            kwargs = {"max_new_tokens": new_token_count, "do_sample": False, "eos_token_id": None, **extra_kwargs}
            model.generate(
                prompt_ids, attention_mask=torch.ones_like(prompt_ids), logits_processor=[force_next_token], **kwargs
            )
            return last_logits[0][:, None]

        return run_generate

    def build_generate_without_cuda_graphs(self) -> StepFunction:
        return self.build_generate(fp.hf.patch(self.get_model(patched=True), capture=False))

    def build_static_cache_generate(self) -> StepFunction:
        """Use one cache length for validation and timing. On a GPU, `generate()` compiles the decode step itself."""
        return self.build_generate(self.unpatched_model, cache_implementation="static", max_cache_len=self.case.size)

    implementations: ClassVar = {
        "flashpos": ImplementationSpec(lambda self: self.build_generate(self.get_model(patched=True))),
        "flashpos, uncaptured": ImplementationSpec(build_generate_without_cuda_graphs),
        "stock": ImplementationSpec(lambda self: self.build_generate(self.unpatched_model), needs_compilation=False),
        "stock, static cache, compiled": ImplementationSpec(build_static_cache_generate),
    }


class FirstGenerateWorkload(ModelGenerateWorkload):
    """The shortest `generate()` call that captures and validates a CUDA graph. It counts as one token."""

    def _count_new_tokens(self, seqlen: int) -> int:
        return min(_TOKENS_TO_VALIDATE_GRAPH, seqlen)

    def count_tokens(self) -> int:
        return 1

    def build_cold_generate(self) -> StepFunction:
        """Build a step that patches the model again before each call, which empties its graph cache."""
        model = self.get_model(patched=True)
        return lambda input_ids: self.build_generate(fp.hf.patch(model, capture=True))(input_ids)

    implementations: ClassVar = {"flashpos": ImplementationSpec(build_cold_generate)}
