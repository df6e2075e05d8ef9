"""Tiny random models of transformers' families, and sweeps that test "fused_position" on all of them.

`python tests/helpers/families.py` compares the logits of every causal language family with eager attention's.
`python tests/helpers/families.py --packing` tests every family for leaks between packed documents, with each marker.
Both print the counts in docs/families.md.
"""

import argparse
import collections
import contextlib
import copy
import functools
import inspect
import itertools
import re
import resource
import sys
import warnings
from typing import NamedTuple
from unittest import mock

import torch
import transformers
from transformers.models.auto import modeling_auto
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

import flashpos as fp

VOCAB_SIZE = 96
MAX_PARAMETERS = 40_000_000
_FIELD_NAMES_BY_SIZE = {
    32: """hidden_size d_model n_embd embed_dim emb_dim dim embedding_size word_embed_proj_dim lru_width mamba_d_head
        hidden_size_global adapter_in_dim adapter_out_dim adapter_input_size""",
    24: """intermediate_size ffn_dim n_inner d_ff dff decoder_ffn_dim encoder_ffn_dim moe_intermediate_size
        shared_expert_intermediate_size shared_intermediate_size intermediate_size_mlp expert_ffn_hidden_size
        ffn_hidden_size dense_intermediate_size moe_shared_expert_intermediate_size""",
    16: """head_dim qk_head_dim kv_lora_rank q_lora_rank v_head_dim global_head_dim swa_head_dim kv_channels
        mamba_d_state ssm_state_size state_size linear_key_head_dim linear_value_head_dim mamba_chunk_size chunk_size
        hidden_size_per_layer_input index_head_dim o_lora_rank linear_head_dim""",
    8: "qk_rope_head_dim qk_nope_head_dim rotary_dim",
    4: """num_hidden_layers n_layer n_layers num_layers decoder_layers encoder_layers sliding_window
        attention_chunk_size attention_window_size index_topk
        num_experts num_local_experts n_routed_experts moe_num_experts""",
    2: """num_attention_heads n_head n_heads num_heads decoder_attention_heads encoder_attention_heads
        num_key_value_heads num_experts_per_tok moe_topk moe_k linear_num_key_heads linear_num_value_heads
        linear_num_heads index_n_heads mamba_n_heads num_experts_per_token swa_num_attention_heads
        swa_num_key_value_heads""",
    1: "n_group num_expert_group topk_group first_k_dense_replace n_groups mamba_n_groups pad_token_id",
    0: "num_kv_shared_layers",
    VOCAB_SIZE: "vocab_size unpadded_vocab_size vocab_size_per_layer_input",
}
TINY_SIZES = {name: size for size, names in _FIELD_NAMES_BY_SIZE.items() for name in names.split()}
# These get their tiny size even if they default to None.
_REQUIRED_SIZE_FIELDS = "head_dim", "num_key_value_heads"
_GEMMA_4 = {"global_head_dim": 16}
_HYBRID = {"layer_types": ["linear_attention", "full_attention"] * 2}
_INDEXER = {"indexer_n_heads": 2, "indexer_kv_heads": 1, "indexer_head_dim": 16, "indexer_budget": 4}
_MROPE = {"rope_parameters": {"rope_type": "default", "rope_theta": 1e4, "mrope_section": [3, 3, 2]}}
# Further fields that a family's tiny config needs. `...` omits a field.
FAMILY_OVERRIDES = {
    **dict.fromkeys(("glm4v_text", "glm_ocr_text", "paddleocr_vl_text", "qwen2_5_vl_text", "qwen2_vl_text"), _MROPE),
    "bamba": {"attn_layer_indices": [1, 3]},
    "clip_text_model": {"eos_token_id": VOCAB_SIZE - 1},  # It pools at this token, so None is invalid.
    "cohere_compass_text": {"rope_parameters": {"full_attention": {"rope_theta": 1e4, "mrope_section": [3, 3, 2]}}},
    "dbrx": {"attn_config": {"rope_theta": 1e4, "clip_qkv": 8.0}, "ffn_config": {"ffn_hidden_size": 32}},
    "deepseek_v2": {"num_experts_per_tok": 2},
    "dory": {"n_input_layers": 1, "n_recurrent_layers": 2, "n_output_layers": 1},
    "dots1": {"n_routed_experts": 4, "n_shared_experts": 1, "num_experts_per_tok": 2},
    "falcon_h1": {"mamba_d_ssm": 64},
    "gemma4_text": _GEMMA_4,
    "gemma4_unified_text": _GEMMA_4,
    "granitemoehybrid": _HYBRID,
    "jamba": {"attn_layer_period": 2, "attn_layer_offset": 1},
    "kolibri1_1": {"index_layers": [0, 2], "kv_source_layers": ..., "index_num_heads": 2},
    "lfm2_moe": {"layer_types": ["conv", "full_attention"] * 2},
    "mimo_v2_flash": {"num_key_value_heads": 1, "head_dim": 24},
    "qwen4_exp_text": {**_INDEXER, "indexer_compress_ratio": 2},
    "xmod": {"default_language": "en_XX"},
    "zaya": {"num_experts_per_tok": 1},
}


def _build_tiny_fields(config):
    """Return the fields that shrink the default `config` to at most four layers of `TINY_SIZES`."""
    fields = {}
    for name, value in vars(config).items():
        if name in config.sub_configs and isinstance(value, transformers.PreTrainedConfig):
            fields[name] = _build_tiny_config(value)
        elif name in TINY_SIZES and (type(value) is int or (value is None and name in _REQUIRED_SIZE_FIELDS)):
            fields[name] = TINY_SIZES[name]
        elif name.endswith("_token_id") and value is not None:
            fields[name] = None if name == "eos_token_id" else VOCAB_SIZE - 1
    num_layers = getattr(config, "num_hidden_layers", None)
    for name, value in vars(config).items():
        if isinstance(value, list) and len(value) == num_layers and num_layers > 4:
            # Cycle through the distinct entries of a per-layer list, in order of first occurrence.
            distinct_entries = [entry for index, entry in enumerate(value) if entry not in value[:index]]
            fields[name] = [TINY_SIZES.get(name, entry) for entry in (distinct_entries * 4)[:4]]
    if "qk_rope_head_dim" in fields and getattr(config, "head_dim", None) == config.qk_rope_head_dim:
        fields["head_dim"] = TINY_SIZES["qk_rope_head_dim"]
    return fields


def _build_tiny_config(config, **overrides):
    fields = {**_build_tiny_fields(config), **overrides, **FAMILY_OVERRIDES.get(config.model_type, {})}
    return type(config)(**copy.deepcopy({name: value for name, value in fields.items() if value is not ...}))


def make_family_config(model_type, **overrides):
    return _build_tiny_config(transformers.AutoConfig.for_model(model_type), **overrides)


def build_family_model(config, implementation, auto_class=transformers.AutoModelForCausalLM):
    """Return an fp32 model in eval mode. Its weights are seeded, and perturbed so that none is 0."""
    torch.manual_seed(0)
    model = auto_class.from_config(copy.deepcopy(config), attn_implementation=implementation, dtype=torch.float32)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter))
    return model.eval()


@contextlib.contextmanager
def count_function_calls(*targets):
    """Yield a list that gains an entry for each call of a function in `targets`, which are (owner, name) pairs."""
    calls = []

    def wrap_function(function):
        def call_and_count(*args, **kwargs):
            calls.append(function)
            return function(*args, **kwargs)

        return call_and_count

    with contextlib.ExitStack() as stack:
        for owner, name in targets:
            stack.enter_context(mock.patch.object(owner, name, wrap_function(getattr(owner, name))))
        yield calls


def count_flashpos_attention_calls():
    """Count the attention calls of `flashpos.hf`, whose modules import the functions by name."""
    modules = [fp, *(module for name, module in sys.modules.copy().items() if name.startswith("flashpos.hf."))]
    names = "attention", "packed_attention", "cached_attention"
    targets = [(module, name) for module in modules for name in names if vars(module).get(name) is getattr(fp, name)]
    return count_function_calls(*targets)


@torch.no_grad()
def compute_logits(model):
    """Return the logits of a left-padded batch without its padding, then those of prefill and two decode steps."""
    input_ids = torch.randint(3, VOCAB_SIZE - 8, (2, 9), generator=torch.Generator().manual_seed(0))
    attention_mask = (torch.arange(9) >= torch.tensor([[3], [0]])).long()
    inputs = {"input_ids": input_ids, "attention_mask": attention_mask}
    uncached_logits = model(**inputs, use_cache=False).logits[attention_mask.bool()]
    options = {"do_sample": False, "use_cache": True, "return_dict_in_generate": True, "output_logits": True}
    step_logits = model.generate(**inputs, max_new_tokens=3, min_new_tokens=3, **options).logits
    return torch.cat([uncached_logits, *step_logits])


def uses_attention_interface(model_type):
    model_class = getattr(transformers, MODEL_FOR_CAUSAL_LM_MAPPING_NAMES[model_type])
    return "ALL_ATTENTION_FUNCTIONS" in inspect.getsource(sys.modules[model_class.__module__])


def validate_parameter_count(config, auto_class):
    with torch.device("meta"):
        parameter_count = auto_class.from_config(copy.deepcopy(config)).num_parameters()
    if parameter_count > MAX_PARAMETERS:
        raise MemoryError(f"the tiny model has {parameter_count} parameters, more than {MAX_PARAMETERS}")


def classify_family(model_type):
    """Compare "fused_position" with eager attention. Return the result and its reason.

    The result is "matches", "rejected", "differs", "has no attention", or "not built" if eager attention fails too.
    """
    fp.hf.register()
    interface_class = type(transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS)
    try:
        config = make_family_config(model_type, is_decoder=True)
        validate_parameter_count(config, transformers.AutoModelForCausalLM)
        eager_model = build_family_model(config, "eager")
        with count_function_calls((interface_class, "get_interface")) as eager_calls:
            expected = compute_logits(eager_model)
    except Exception as error:
        return "not built", repr(error)
    try:
        fused_model = build_family_model(config, "fused_position")
        with count_flashpos_attention_calls() as flashpos_calls:
            actual = compute_logits(fused_model)
    except ValueError as error:
        return "rejected", str(error)
    if not torch.allclose(actual, expected, rtol=1e-4, atol=1e-4):
        return "differs", f"by {(actual - expected).abs().max():.2g}"
    if not flashpos_calls and not eager_calls:
        return "has no attention", ""
    if len(flashpos_calls) < len(eager_calls):
        return "differs", f"{len(flashpos_calls)} flashpos calls for {len(eager_calls)} eager attention calls"
    return "matches", ""


class Packing(NamedTuple):
    """One way to call a model with packed documents."""

    marker_names: tuple[str, ...]
    # None leaves the argument out.
    use_cache: bool | None = None
    batch_size: int = 1
    left_padding: int = 0
    is_training: bool = False
    calls_base_model: bool = False


_VARLEN_MARKERS = "cu_seq_lens_q", "cu_seq_lens_k", "max_length_q", "max_length_k"
_ALL_MARKERS = "position_ids", "seq_idx", *_VARLEN_MARKERS
PACKINGS = {
    "position_ids": Packing(("position_ids",)),
    "cu_seq_lens_q": Packing(("cu_seq_lens_q",), use_cache=False),
    "seq_idx": Packing(("seq_idx",)),
    "position_ids, seq_idx": Packing(("position_ids", "seq_idx"), use_cache=False),
    "position_ids, cu_seq_lens": Packing(("position_ids", *_VARLEN_MARKERS)),
    "all markers": Packing(_ALL_MARKERS, use_cache=False),
    "position_ids, 2 rows, padding": Packing(("position_ids",), batch_size=2, left_padding=3),
    "all markers, 2 rows, checkpointing": Packing(_ALL_MARKERS, batch_size=2, is_training=True),
    "4-D mask": Packing(("attention_mask",), use_cache=False),
    "cu_seq_lens_k, base model": Packing(("cu_seq_lens_k",), calls_base_model=True),
}
# The task heads to try for each category of model, in order. A family counts once in each category that it has.
TASK_HEADS_BY_CATEGORY = {
    "decoder": ["CausalLM"],
    "encoder": ["MaskedLM", "TokenClassification", "TextEncoding"],
    "encoder-decoder": ["Seq2SeqLM"],
    "multimodal": ["ImageTextToText"],
}
_DOCUMENT_LENGTHS_BY_ROW = (6, 9, 5), (3, 7, 10)
# The inputs have token ids in [8, 48). Adding 40 moves a token to [48, 88).
_MIN_TOKEN_ID, _MIN_REPLACED_TOKEN_ID = 8, 48


def build_packed_inputs(marker_names, batch_size=1, left_padding=0, is_causal=True):
    """Return the arguments for rows of three documents, and a mask of the middle document's tokens."""
    generator = torch.Generator().manual_seed(0)
    collator = transformers.DataCollatorWithFlattening(return_flash_attn_kwargs=True, return_seq_idx=True)
    documents = [
        {"input_ids": torch.randint(_MIN_TOKEN_ID, _MIN_REPLACED_TOKEN_ID, (length,), generator=generator)}
        for length in itertools.chain(*_DOCUMENT_LENGTHS_BY_ROW[:batch_size])
    ]
    batch = collator(documents)
    batch |= {name: batch[name].view(batch_size, -1) for name in ("input_ids", "position_ids", "seq_idx")}
    document_ids = batch["seq_idx"] = batch["seq_idx"] % 3
    is_same_document = document_ids[:, None, :, None] == document_ids[:, None, None]
    is_visible = is_same_document.tril() if is_causal else is_same_document
    batch["attention_mask"] = torch.where(is_visible, 0, torch.finfo(torch.float32).min)
    inputs = {name: batch[name] for name in ("input_ids", *marker_names)}
    if left_padding:
        inputs["attention_mask"] = torch.ones_like(batch["input_ids"])
        inputs = {name: torch.nn.functional.pad(x, (left_padding, 0)) for name, x in inputs.items()}
    return inputs, torch.nn.functional.pad(document_ids == 1, (left_padding, 0))


def check_packing(model, packing_name, is_causal=True):
    """Return "isolated", "rejected" or "leaks", and the reason.

    The middle document's tokens are replaced. The other two must keep their outputs, and send it no gradient.
    """
    packing = PACKINGS[packing_name]
    inputs, is_replaced = build_packed_inputs(packing.marker_names, packing.batch_size, packing.left_padding, is_causal)
    is_unchanged = ~is_replaced & inputs["attention_mask"].bool() if packing.left_padding else ~is_replaced
    inputs = {name: x.to(model.device) if isinstance(x, torch.Tensor) else x for name, x in inputs.items()}
    if packing.use_cache is not None:
        inputs["use_cache"] = packing.use_cache
    replaced_ids = inputs["input_ids"] + (_MIN_REPLACED_TOKEN_ID - _MIN_TOKEN_ID) * is_replaced.to(model.device)
    if packing.is_training and model.supports_gradient_checkpointing:
        model.gradient_checkpointing_enable()
    model = (model.base_model if packing.calls_base_model else model).train(packing.is_training)

    def run_model(input_ids):
        torch.manual_seed(0)
        with torch.set_grad_enabled(packing.is_training):
            return model(**inputs | {"input_ids": input_ids})[0]

    try:
        original_output, replaced_output = run_model(inputs["input_ids"]), run_model(replaced_ids)
        if packing.is_training:
            model.zero_grad()
            replaced_output[is_unchanged].sin().sum().backward()
    except ValueError as error:
        if not re.search("document|cu_seq_lens|attention_mask", str(error)):
            raise
        return "rejected", str(error)
    finally:
        model.eval()
    assert not original_output[is_replaced].equal(replaced_output[is_replaced]), "the replaced tokens change no output"
    if not original_output[is_unchanged].allclose(replaced_output[is_unchanged], rtol=1e-5, atol=1e-5):
        return "leaks", f"by {(original_output - replaced_output)[is_unchanged].abs().max():.2g}"
    if packing.is_training:
        embeddings = model.get_input_embeddings().weight
        # A tied output head would send a gradient to every token id.
        is_tied = getattr(model.get_output_embeddings(), "weight", None) is embeddings
        if not is_tied and embeddings.grad[_MIN_REPLACED_TOKEN_ID:].any():
            return "leaks", "through the backward pass"
    return "isolated", ""


def get_auto_class(model_type, category):
    for task_head in TASK_HEADS_BY_CATEGORY[category]:
        auto_class = getattr(transformers, f"AutoModelFor{task_head}")
        if model_type in auto_class._model_mapping._model_mapping:
            return auto_class
    return None


def list_families(category):
    model_types = [name for name in transformers.CONFIG_MAPPING if get_auto_class(name, category)]
    if category != "encoder":
        return model_types
    # Decoders also have token classification heads, and BART has a masked LM head.
    masked_lm_types, seq2seq_types = modeling_auto.MODEL_FOR_MASKED_LM_MAPPING_NAMES, list_families("encoder-decoder")
    encoder_types = [name for name in model_types if name in masked_lm_types or not get_auto_class(name, "decoder")]
    return [name for name in encoder_types if name not in seq2seq_types]


def build_packing_model(model_type, category):
    fp.hf.register()
    config = make_family_config(model_type, **({"is_decoder": True} if category == "decoder" else {}))
    config.tie_word_embeddings = False
    auto_class = get_auto_class(model_type, category)
    validate_parameter_count(config, auto_class)
    return build_family_model(config, "fused_position", auto_class)


def check_all_packings(model_type, category):
    """Return (result, reason) by packing name, or under the key "unpacked" if even an unpacked call fails."""
    try:
        model = build_packing_model(model_type, category)
        input_ids = build_packed_inputs(marker_names=())[0]["input_ids"]
        if model.config.is_encoder_decoder:
            model.forward = functools.partial(model.forward, decoder_input_ids=input_ids)
        with torch.no_grad():
            model(input_ids=input_ids, use_cache=False)
    except Exception as error:
        is_flashpos_error = isinstance(error, ValueError) and re.search("fused_position|flashpos", str(error))
        return {"unpacked": ("unsupported" if is_flashpos_error else "not built", repr(error))}
    results = {}
    for packing_name in PACKINGS:
        try:
            results[packing_name] = check_packing(model, packing_name, is_causal=category != "encoder")
        except Exception as error:
            results[packing_name] = "fails", repr(error)
    return results


def sweep_packing(model_types):
    """Print the results for `model_types`, or for all families if it is empty. Return True if any leaks or fails."""
    counts = collections.defaultdict(collections.Counter)
    for category in TASK_HEADS_BY_CATEGORY:
        for model_type in list_families(category):
            if model_types and model_type not in model_types:
                continue
            results = check_all_packings(model_type, category)
            for packing_name, (result, reason) in results.items():
                counts[packing_name][result] += 1
                if result != "isolated":
                    print(f"{category} {model_type} [{packing_name}]: {result}: {reason[:300]!r}", flush=True)
            distinct_results = sorted({result for result, _ in results.values()})
            counts[category][" or ".join(distinct_results)] += 1
    print(f"transformers {transformers.__version__}:")
    for name in (*TASK_HEADS_BY_CATEGORY, *PACKINGS):
        print(f"{name}: {dict(sorted(counts[name].items()))}")
    return any(counts[packing_name]["leaks"] or counts[packing_name]["fails"] for packing_name in PACKINGS)


def sweep_logits(model_types):
    """Print the results for `model_types`, or for all families if it is empty. Return True if any differs or fails."""
    counts = collections.Counter()
    for model_type in model_types or MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        try:
            result, reason = classify_family(model_type)
        except Exception as error:
            result, reason = "fails", repr(error)
        has_interface = uses_attention_interface(model_type)
        counts["interface" if has_interface else "no interface", result] += 1
        if result != "matches":
            label = model_type if has_interface else f"{model_type} (no interface)"
            print(f"{label}: {result}: {reason[:160]}", flush=True)
    print(f"transformers {transformers.__version__}:", *sorted(counts.items()), sep="\n")
    return any(result in ("differs", "fails") for _, result in counts)


def configure_sweep_process():
    """Limit the process to 6 GiB of data, and silence warnings."""
    resource.setrlimit(resource.RLIMIT_DATA, (6 << 30, 6 << 30))
    transformers.logging.set_verbosity(transformers.logging.CRITICAL)
    warnings.simplefilter("ignore")


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model_types", nargs="*", help="default: all")
    parser.add_argument("--packing", action="store_true")
    arguments = parser.parse_args()
    configure_sweep_process()
    return (sweep_packing if arguments.packing else sweep_logits)(arguments.model_types)


if __name__ == "__main__":
    sys.exit(main())
