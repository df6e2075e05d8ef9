"""Task heads, such as `BloomForCausalLM`, around a BLOOM, MPT or Falcon decoder that was patched on its own.

They drop the arguments that mark packed documents, so they need a `TaskHeadForward`. The decoder keeps no reference to
them, so that a copy or a pickle of the decoder includes no task head.
"""

import gc

from transformers import PreTrainedModel

from flashpos.hf.patching.architectures import ARCHITECTURES
from flashpos.hf.patching.attribute_edits import is_library_function
from flashpos.hf.patching.model_forward import DecoderForward, TaskHeadForward
from flashpos.hf.transformers_private import get_forward_attribute, restore_forward


def needs_task_head_patch(model: object) -> bool:
    """Return True if `model` is a decoder whose task heads drop `**kwargs`."""
    if not isinstance(model, PreTrainedModel) or model.base_model is not model:
        return False
    architecture = ARCHITECTURES.get(model.config.model_type)
    return architecture is not None and architecture.drops_kwargs


def find_task_heads(decoder: PreTrainedModel) -> list[PreTrainedModel]:
    """Return the decoder's parent models, from the garbage collector's objects: a module has no link to its parents."""
    if not needs_task_head_patch(decoder):
        return []
    models = [instance for instance in gc.get_objects() if issubclass(type(instance), PreTrainedModel)]
    if not any(model is decoder for model in models):
        raise ValueError("the decoder's task head cannot be found after gc.freeze(): pass the model that you call")
    return [model for model in models if decoder in vars(model).get("_modules", {}).values()]


def patch_task_head(task_head: PreTrainedModel) -> None:
    """Wrap the head's `forward`, unless it is user code, which chooses the arguments that the decoder gets."""
    attribute = get_forward_attribute(task_head)
    is_patched = isinstance(vars(task_head).get(attribute), TaskHeadForward)
    if is_library_function(type(task_head).forward) and not is_patched:
        vars(task_head)[attribute] = TaskHeadForward(task_head)


def patch_new_task_head(parent: PreTrainedModel, child: PreTrainedModel) -> None:
    """Patch `parent` if its new submodule `child` is a patched decoder."""
    if needs_task_head_patch(child) and isinstance(vars(child).get(get_forward_attribute(child)), DecoderForward):
        patch_task_head(parent)


def unpatch_task_head(task_head: PreTrainedModel) -> None:
    """Remove the `TaskHeadForward`. If other code has wrapped it, it stays, with no effect on an unpatched decoder."""
    forward = vars(task_head).get(get_forward_attribute(task_head))
    if isinstance(forward, TaskHeadForward):
        restore_forward(task_head)
        if forward.wrapped_forward is not None:
            vars(task_head)[get_forward_attribute(task_head)] = forward.wrapped_forward
