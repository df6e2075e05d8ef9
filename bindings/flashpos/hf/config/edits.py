"""Copy-on-write edits of a model's config, which leave other models that share the config unchanged."""

import copy
import gc
from collections.abc import Mapping
from typing import TYPE_CHECKING

from flashpos.hf.extra import import_transformers
from flashpos.hf.patching.attribute_edits import AttributeEdit

if TYPE_CHECKING:
    from transformers import PreTrainedModel


def copy_configs(model: "PreTrainedModel") -> list[AttributeEdit]:
    """Replace the configs of the model's modules with copies. Return the edits that restore the originals."""
    # deepcopy's memo maps the id of the config, and of each sub-config, to its copy.
    copies_by_id: dict[int, object] = {}
    copy.deepcopy(model.config, copies_by_id)
    modules = [module for module in model.modules() if id(vars(module).get("config")) in copies_by_id]
    restoring_edits = [(module, "config", module.config) for module in modules]
    for module, _, config in restoring_edits:
        module.config = copies_by_id[id(config)]
    return restoring_edits


def set_config_fields(model: "PreTrainedModel", fields: Mapping[str, object]) -> None:
    """Set `fields` in a copy of the text config of `model` and of each enclosing model. None deletes a field.

    `save_pretrained` writes the config of the model that it is called on, which may enclose the patched one.
    """
    owners = [*_find_enclosing_models(model), model]
    for owner in owners:
        copy_configs(owner)
    for owner in owners:
        text_config = owner.config.get_text_config()
        for name, value in fields.items():
            if value is None:
                vars(text_config).pop(name, None)
            else:
                setattr(text_config, name, copy.deepcopy(value))


def _find_enclosing_models(model: "PreTrainedModel") -> list["PreTrainedModel"]:
    """Return the models that contain `model` and whose text config describes only it, outermost first.

    A module has no reference to its parents, so this searches the garbage collector's objects.
    """
    base_class = import_transformers().PreTrainedModel
    model_type = model.config.get_text_config().model_type
    parents = [
        candidate
        for candidate in gc.get_objects()
        if issubclass(type(candidate), base_class) and candidate is not model and "config" in vars(candidate)
        if [module for module in candidate.modules() if type(module) is type(model)] == [model]
        if candidate.config.get_text_config().model_type == model_type
    ]
    return sorted(parents, key=lambda parent: -len(list(parent.modules())))
