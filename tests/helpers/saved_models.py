"""Tiny on-disk checkpoints with a tokenizer, and reference losses from unpatched transformers models."""

import functools
import json
import shutil

import tokenizers
import torch
import transformers

import families
import tiny_models
from flashpos_bench.common import texts

VOCAB_SIZE = 400
TRAINED_LENGTH = 48
TARGET_LENGTH = 120
FAST_EXTEND_OPTIONS = {"passes": 9, "windows": 2, "trials": 1, "dtype": "float32"}
SAMPLE_TEXT = texts.load_python_reference()[:6000]


@functools.cache
def get_tiny_tokenizer():
    """Return a byte-level BPE tokenizer that prepends BOS, and merges a space with what follows, including digits."""
    bpe = tokenizers.ByteLevelBPETokenizer()
    passkey_text = "The pass key for is 1 2 3 4 5 6 7 8 9. Remember it. What is the pass key for?" * 50
    corpus = [SAMPLE_TEXT, passkey_text]
    bpe.train_from_iterator(corpus, VOCAB_SIZE, special_tokens=["<pad>", "<s>"], show_progress=False)
    bpe.post_processor = tokenizers.processors.TemplateProcessing("<s> $A", special_tokens=[("<s>", 1)])
    backend_tokenizer = tokenizers.Tokenizer.from_str(bpe.to_str())
    return transformers.PreTrainedTokenizerFast(tokenizer_object=backend_tokenizer, bos_token="<s>")


def save_tiny_checkpoint(directory, family="qwen3", *, config_json_fields=None, **config_overrides):
    """Save a model and the tokenizer, and return `directory`.

    `config_json_fields` are written directly to config.json, for fields that the config class would normalize.
    """
    fields = {"vocab_size": VOCAB_SIZE, "max_position_embeddings": TRAINED_LENGTH, **config_overrides}
    if family in tiny_models.FAMILIES or family in tiny_models.VARIANTS:
        model = tiny_models.make_tiny_model(family, **fields)
    else:
        model = families.build_family_model(families.make_family_config(family, **fields), "eager")
    model.save_pretrained(directory)
    get_tiny_tokenizer().save_pretrained(directory)
    update_config_json(directory, config_json_fields or {})
    return directory


def update_config_json(directory, fields, section=None):
    config_path = directory / "config.json"
    config = json.loads(config_path.read_text())
    (config[section] if section else config).update(fields)
    config_path.write_text(json.dumps(config))


def write_sample_text(directory):
    path = directory / "text.txt"
    path.write_text(SAMPLE_TEXT, encoding="utf-8")
    return path


def get_held_out_windows(results):
    """Rebuild the token ids [windows, length] of the held-out windows from the results of `extend`."""
    token_ids = get_tiny_tokenizer()(SAMPLE_TEXT, add_special_tokens=False).input_ids
    prefix_ids, starts = results["text"]["opening"], results["text"]["held_out_starts"]
    return torch.tensor([(prefix_ids + token_ids[start:])[: results["length"]] for start in starts])


def load_unpatched_model(directory, fields, section=None):
    """Load a copy of the checkpoint with `fields` set in its config.json, as a user would."""
    edited_directory = shutil.copytree(directory, directory.with_name(f"{directory.name}-edited"), dirs_exist_ok=True)
    update_config_json(edited_directory, fields, section)
    model_type = json.loads((edited_directory / "config.json").read_text())["model_type"]
    # SDPA ignores soft caps, and in transformers 5.17 Falcon's eager attention adds ALiBi twice.
    attn_implementation = "sdpa" if model_type == "falcon" else "eager"
    return transformers.AutoModelForCausalLM.from_pretrained(
        edited_directory, dtype=torch.float32, attn_implementation=attn_implementation
    )


@torch.no_grad()
def compute_token_losses(model, input_ids):
    """Return the next-token cross-entropy, [batch, seq - 1]."""
    logits = model(input_ids=input_ids, use_cache=False).logits
    return torch.nn.functional.cross_entropy(logits[:, :-1].mT, input_ids[:, 1:], reduction="none")
