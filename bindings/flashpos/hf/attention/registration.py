"""Registration of attn_implementation="fused_position" with transformers. It applies to the whole process."""

import functools
from collections.abc import Callable

import torch
from torch.nn import Module
from transformers import AttentionInterface, PreTrainedModel

from flashpos.hf.attention.interface import attention_forward
from flashpos.hf.attention.lazy_mask import ATTN_IMPLEMENTATION
from flashpos.hf.attention.packed_mask import add_packed_sequences
from flashpos.hf.attention.packing_guard import guard_class
from flashpos.hf.patching.task_heads import patch_new_task_head
from flashpos.hf.patching.validation import validate_attention_interface
from flashpos.hf.transformers_private import (
    allow_in_continuous_batching,
    get_attention_implementation,
    has_run_post_init,
    register_falcon_implementation,
    wrap_mask_preprocessing,
    wrap_model_classes,
)

type ModelCallback = Callable[[PreTrainedModel], None]


@functools.cache
def register_attn_implementation(on_model_built: ModelCallback) -> None:
    """Register the implementation, and call `on_model_built` on every model that is later constructed with it."""
    AttentionInterface.register(ATTN_IMPLEMENTATION, attention_forward)
    allow_in_continuous_batching(ATTN_IMPLEMENTATION)
    wrap_mask_preprocessing(add_packed_sequences)
    wrap_model_classes(guard_class)
    register_falcon_implementation(ATTN_IMPLEMENTATION)
    # BLOOM, MPT and the Falcon of transformers 5.17 never call `AttentionInterface`, so they must be patched.
    # transformers has no hook for a constructed model, but every constructor registers a submodule.
    torch.nn.modules.module.register_module_module_registration_hook(
        functools.partial(_handle_new_submodule, on_model_built)
    )


def _handle_new_submodule(on_model_built: ModelCallback, parent: Module, name: str, child: Module) -> None:
    """If `parent` is being constructed with "fused_position", intercept `post_init`, which ends its constructor."""
    if not isinstance(parent, PreTrainedModel):
        return
    patch_new_task_head(parent, child)
    if has_run_post_init(parent):
        return
    model_config = vars(parent).get("config")
    configs = model_config, getattr(model_config, "text_config", None)
    if any(get_attention_implementation(config) == ATTN_IMPLEMENTATION for config in configs):
        validate_attention_interface(parent, ATTN_IMPLEMENTATION)
        guard_class(type(parent))  # Its `forward` may have been replaced since the class was defined.
        vars(parent)["post_init"] = functools.partial(_run_post_init, parent, on_model_built)


def _run_post_init(model: PreTrainedModel, on_model_built: ModelCallback) -> None:
    del vars(model)["post_init"]
    model.post_init()
    on_model_built(model)
