"""A checkpoint on the Hugging Face Hub or in a directory. It is never modified, and its remote code is never run."""

from __future__ import annotations

import contextlib
import os
from collections.abc import Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING

import torch

import flashpos as fp
from flashpos.hf.config.load import copy_validated_fields, read_config_file
from flashpos.hf.config.model_types import MODEL_FAMILIES
from flashpos.hf.extra import import_transformers
from flashpos_bench.common.model_scheme import ModelScheme, read_model_scheme, suppress_transformers_warnings
from flashpos_bench.extend.result_types import ConfigFields

if TYPE_CHECKING:
    from transformers import PreTrainedConfig, PreTrainedModel, PreTrainedTokenizerBase


@contextlib.contextmanager
def _reraise_as_value_error(summary: str) -> Iterator[None]:
    """Reduce the custom exceptions of transformers and huggingface_hub, which span paragraphs, to one sentence."""
    try:
        with suppress_transformers_warnings():
            yield
    except Exception as error:
        first_sentence = " ".join(str(error).split()).partition(". ")[0]
        raise ValueError(f"{summary}: {first_sentence:.300}") from error


@contextlib.contextmanager
def _disable_loading_progress_bar() -> Iterator[None]:
    """Disable transformers' bar, which would overwrite ours and precede a one-line error. Download bars remain."""
    logging = import_transformers().logging
    previous_hook = logging.set_tqdm_hook(lambda make_bar, args, kwargs: make_bar(*args, **kwargs | {"disable": True}))
    try:
        yield
    finally:
        logging.set_tqdm_hook(previous_hook)


@dataclass(frozen=True)
class Checkpoint:
    name: str  # As the user gave it.
    source: str  # The argument for `from_pretrained`.
    directory: Path  # For a Hub model, its snapshot directory in the cache.
    config_json: ConfigFields

    @property
    def text_config_key(self) -> str | None:
        """The key of config.json that holds the text model's fields, or None if they are at the top level."""
        return "text_config" if isinstance(self.config_json.get("text_config"), dict) else None

    @property
    def text_fields(self) -> ConfigFields:
        return self.config_json[self.text_config_key] if self.text_config_key else self.config_json

    @property
    def revision(self) -> str | None:
        """The commit hash of a Hub model, which is the name of its snapshot directory."""
        return None if Path(self.source).is_dir() else self.directory.name

    def build_config(self, overrides: ConfigFields) -> PreTrainedConfig:
        """Return the config that transformers would load if `overrides` were set in the text model's fields."""
        fields = self.text_fields | overrides
        if self.text_config_key:
            fields = self.config_json | {self.text_config_key: fields}
        fields = copy_validated_fields("config", fields)
        with _reraise_as_value_error(f"transformers rejects the config of {self.name}"):
            return import_transformers().CONFIG_MAPPING[fields["model_type"]].from_dict(fields)

    def read_scheme(self, overrides: ConfigFields) -> ModelScheme:
        # The model's own code pairs the channels, so the pairing is arbitrary for a family that flashpos does not know.
        return read_model_scheme(self.build_config(overrides), "half")

    def compute_fingerprint(self) -> tuple[str, object]:
        """Return a JSON-serializable value that changes whenever the weights may have changed."""
        if self.revision:
            return self.source, self.revision
        paths = sorted(path for path in self.directory.iterdir() if path.is_file())
        return str(self.directory), [(path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in paths]

    def load_tokenizer(self) -> PreTrainedTokenizerBase:
        with _reraise_as_value_error(f"cannot load the tokenizer of {self.name}"):
            tokenizer = import_transformers().AutoTokenizer.from_pretrained(self.source, trust_remote_code=False)
        # If the tokenizer files are missing, transformers builds a tokenizer that has only special tokens.
        if len(tokenizer) <= len(tokenizer.added_tokens_decoder):
            raise ValueError(f"{self.name} has no tokenizer: save one in the directory of its weights")
        return tokenizer

    def load_model(self, dtype: torch.dtype, device: str) -> PreTrainedModel:
        """Load the model with flashpos's attention, whose masks are linear in length. On a GPU it uses the kernels."""
        fp.hf.register()
        attn_implementation: str | dict[str, str] = "fused_position"
        if self.text_config_key:
            attn_implementation = {"": "eager", self.text_config_key: "fused_position"}
        with _reraise_as_value_error(f"cannot load {self.name}"), _disable_loading_progress_bar():
            model, loading_info = import_transformers().AutoModelForCausalLM.from_pretrained(
                self.source,
                dtype=dtype,
                attn_implementation=attn_implementation,
                output_loading_info=True,
                weights_only=True,
                trust_remote_code=False,
            )
        if missing_keys := sorted(loading_info["missing_keys"]):
            raise ValueError(f"{self.name} lacks {len(missing_keys)} of its weights, such as {missing_keys[0]}")
        return model.to(device).eval()


def _resolve_model_name(name: str) -> tuple[str, Path]:
    """Return the argument for `from_pretrained`, and the directory that holds config.json."""
    path = Path(name).expanduser()
    if path.is_dir():
        if not (path / "config.json").is_file():
            raise FileNotFoundError(f"{name} is not a model directory: it has no config.json")
        return str(path), path.resolve()
    if path.exists():
        raise NotADirectoryError(f"{name} is a file: specify the model's directory")
    if name.count("/") > 1 or name.startswith(("/", ".", "~")):
        raise FileNotFoundError(f"there is no model {name}: no such directory")
    with _reraise_as_value_error(f"there is no model {name}: it is not a directory, and the Hub lookup failed"):
        return name, Path(import_transformers().utils.cached_file(name, "config.json")).parent


def find_checkpoint(model: str | os.PathLike[str]) -> Checkpoint:
    """Read only config.json. Raise ValueError unless it is a causal language model with ALiBi or a scalable RoPE."""
    import_transformers()
    from transformers.models.auto.configuration_auto import CONFIG_MAPPING_NAMES
    from transformers.models.auto.modeling_auto import MODEL_FOR_CAUSAL_LM_MAPPING_NAMES

    name = os.fspath(model)
    if not name:
        raise ValueError("model must be a Hub model id or a directory, got an empty string")
    source, directory = _resolve_model_name(name)
    checkpoint = Checkpoint(name, source, directory, read_config_file(directory))
    model_type = str(checkpoint.config_json.get("model_type"))
    if model_type not in CONFIG_MAPPING_NAMES:
        raise ValueError(
            f"transformers has no model of type {model_type!r}, and the remote code of {name} is never run"
        )
    if model_type not in MODEL_FOR_CAUSAL_LM_MAPPING_NAMES:
        raise ValueError(f"{name} is of type {model_type!r}, which is not a causal language model")
    config = checkpoint.build_config({}).get_text_config(decoder=True)
    family = MODEL_FAMILIES.get(config.model_type)
    if getattr(config, "rope_parameters", None) or (family and family.get_alibi_parameters(config)):
        return checkpoint
    if family and family.pairing:
        raise ValueError(f"{name} cannot be extended: transformers reads no RoPE scaling from a {model_type} config")
    raise ValueError(f"{name} uses neither RoPE nor ALiBi: a model with learned positions, or none, cannot be scaled")
