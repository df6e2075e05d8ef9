"""Compares `rope_from_config` with the rotation that each layer of a tiny transformers model applies to its queries.

`python tests/helpers/rope_sweep.py` does so for every family with `rope_parameters`, under each of `VARIANTS`.
"""

import collections
import copy
import dataclasses
import sys
from unittest import mock

import torch
import transformers
from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, MODEL_MAPPING_NAMES

import families
import flashpos as fp
from flashpos.hf.config.model_types import MODEL_FAMILIES

POSITIONS = torch.tensor([[1, 2, 5, 17, 40, 62]])
# Fields that are set in each entry of `rope_parameters`.
VARIANTS = {
    "unchanged": {},
    "partial": {"rope_type": "default", "partial_rotary_factor": 0.5},
    "partial linear": {"rope_type": "linear", "factor": 4.0, "partial_rotary_factor": 0.5},
    "yarn": {"rope_type": "yarn", "factor": 4.0, "original_max_position_embeddings": 32},
    "alpha": {"rope_type": "dynamic", "factor": 2.0, "alpha": 100.0},
    "proportional": {"rope_type": "proportional", "factor": 2.0, "partial_rotary_factor": 0.5},
}


def build_config(model_type, variant="unchanged", **fields):
    config = families.make_family_config(model_type, **fields)
    parameters = config.get_text_config(decoder=True).rope_parameters
    layer_type_entries = [entry for entry in parameters.values() if isinstance(entry, dict)]
    for entry in layer_type_entries or [parameters]:
        entry.update(VARIANTS[variant])
    return config


def build_model(config):
    is_causal = config.model_type in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES
    auto_class = transformers.AutoModelForCausalLM if is_causal else transformers.AutoModel
    torch.manual_seed(0)
    return auto_class.from_config(copy.deepcopy(config), attn_implementation="eager", dtype=torch.float32).eval()


@torch.no_grad()
def record_queries(model, positions):
    """Return the queries, [batch, seq, heads, head_dim], by layer index.

    Attention returns zeros, so no layer's queries depend on another layer's RoPE.
    """
    queries = {}

    def record_query(module, query, key, value, *args, **kwargs):
        layer_index = getattr(module, "layer_idx", None)
        queries.setdefault(len(queries) if layer_index is None else layer_index, query.transpose(1, 2))
        return query.new_zeros(len(query), query.shape[2], query.shape[1], value.shape[-1]), None

    interface_class = type(transformers.modeling_utils.ALL_ATTENTION_FUNCTIONS)
    input_ids = torch.arange(3, 3 + positions.shape[1])[None]
    with mock.patch.object(interface_class, "get_interface", return_value=record_query):
        model(input_ids=input_ids, attention_mask=torch.ones_like(input_ids), position_ids=positions, use_cache=False)
    return queries


def are_parallel(actual, expected):
    """Compare directions only, since some families normalize or scale the queries after the rotation."""
    actual, expected = (torch.nn.functional.normalize(x, dim=-1) for x in (actual, expected))
    return torch.allclose(actual, expected, atol=1e-4, rtol=0)


def is_rotated_by(rope, unrotated, rotated, config):
    if rope is None:
        return are_parallel(unrotated, rotated)
    uses_mla = bool(getattr(config, "qk_rope_head_dim", None))
    if rope.head_dim > rotated.shape[-1] or (rope.head_dim < rotated.shape[-1] and not uses_mla):
        return False
    unrotated, rotated = (x[..., -rope.head_dim :] for x in (unrotated, rotated))
    # `unrotated` already includes the amplitude. MLA permutes the channels as it rotates.
    scaling = fp.Frequencies(rope.at_length(int(POSITIONS.max()) + 2).frequencies())
    pairings = [rope.pairing] if config.model_type in MODEL_FAMILIES and not uses_mla else ["half", "interleaved"]
    candidates = (
        dataclasses.replace(rope, pairing=pairing, scaling=scaling, sections=None, cycled=False) for pairing in pairings
    )
    return any(
        are_parallel(fp.apply_rope(unrotated, None, candidate, POSITIONS)[0], rotated) for candidate in candidates
    )


def compare_layers(config):
    """Return "matches", "rejected" or "differs" by layer index."""
    model, text_config = build_model(config), config.get_text_config(decoder=True)
    # Relative to position 1, since position 0 resets RecurrentGemma's state.
    unrotated, rotated = (record_queries(model, positions + 1) for positions in (0 * POSITIONS, POSITIONS))
    listed_pairing = getattr(MODEL_FAMILIES.get(text_config.model_type), "pairing", None)
    results = {}
    # HRM counts each pass through a layer in num_hidden_layers.
    layer_count = len(rotated) if text_config.model_type == "hrm_text" else text_config.num_hidden_layers
    for index in range(layer_count) if rotated else ():
        try:
            rope = fp.hf.rope_from_config(config, layer_type=index, pairing=None if listed_pairing else "half")
        except ValueError:
            results[index] = "rejected"
        else:
            if index in rotated:
                matches = is_rotated_by(rope, unrotated[index], rotated[index], text_config)
            else:  # The layer has no attention.
                matches = rope is None
            results[index] = "matches" if matches else "differs"
    return results


def classify_variant(model_type, variant):
    """Return the worst result of any layer, and the results by layer or the reason that there are none."""
    try:
        config = build_config(model_type, variant)
        with torch.device("meta"):
            if build_model(config).num_parameters() > families.MAX_PARAMETERS:
                return "not built", "too many parameters"
        results = compare_layers(config)
    except Exception as error:
        return "not built", repr(error)
    for result in ("differs", "rejected", "matches"):
        if result in results.values():
            return result, results
    return "not built", results


def main(model_types):
    families.configure_sweep_process()
    counts = collections.Counter()
    for model_type in model_types:
        for variant in VARIANTS:
            result, detail = classify_variant(model_type, variant)
            counts[variant, result] += 1
            if result == "differs" or (variant == "unchanged" and result != "matches"):
                print(f"{model_type}, {variant}: {result}: {detail!s:.160}", flush=True)
            if (variant, result) == ("unchanged", "not built"):
                break
    print(f"transformers {transformers.__version__}:", *sorted(counts.items()), sep="\n")
    return any(result == "differs" for _, result in counts)


def list_rope_families():
    names = sorted({*MODEL_FOR_CAUSAL_LM_MAPPING_NAMES, *MODEL_MAPPING_NAMES} & {*transformers.CONFIG_MAPPING.keys()})
    config_classes = {name: transformers.CONFIG_MAPPING[name] for name in names}
    return [
        name for name, cls in config_classes.items() if hasattr(cls, "rope_parameters") and hasattr(cls, "vocab_size")
    ]


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:] or list_rope_families()))
