"""An undo log of instance attribute edits, and predicates that detect third-party changes to a model's code."""

from dataclasses import dataclass
from typing import Any

from torch.nn import Module

from flashpos.hf.transformers_private import get_forward_attribute, is_transformers_class, restore_forward

# (object, attribute name, value)
AttributeEdit = tuple[Any, str, Any]


@dataclass
class AttributeEditLog:
    """Applies attribute edits, and records the state of each attribute before its first edit."""

    replaced_attributes: list[AttributeEdit]  # With their original values.
    added_attributes: list[tuple[Any, str]]

    def apply_edits(self, edits: list[AttributeEdit]) -> None:
        for owner, name, value in edits:
            if not self._is_logged(owner, name):
                if name in vars(owner):
                    self.replaced_attributes.append((owner, name, vars(owner)[name]))
                else:
                    self.added_attributes.append((owner, name))
            object.__setattr__(owner, name, value)

    def undo_edits(self) -> None:
        for owner, name, original_value in self.replaced_attributes:
            object.__setattr__(owner, name, original_value)
        for owner, name in self.added_attributes:
            if name == "forward":
                restore_forward(owner)
            elif name in vars(owner):
                delattr(owner, name)

    def _is_logged(self, owner: object, name: str) -> bool:
        entries = (*self.replaced_attributes, *self.added_attributes)
        return any(entry[0] is owner and entry[1] == name for entry in entries)


def is_transformers_module(module: object) -> bool:
    """Return False for remote code and subclasses, which can have the same class name but other behaviour."""
    return is_transformers_class(type(module))


def is_library_function(function: object, packages: tuple[str, ...] = ("transformers", "torch", "kernels")) -> bool:
    """Return True if `function` and every function that it wraps are defined in `packages` or by the packing guard."""
    # Read from `__globals__`, since `functools.wraps` copies `__module__` to a wrapper.
    module_name = getattr(function, "__globals__", {}).get("__name__", "")
    wrapped = getattr(function, "__wrapped__", None)
    is_known = module_name.partition(".")[0] in packages or module_name == "flashpos.hf.attention.packing_guard"
    return is_known and (wrapped is None or is_library_function(wrapped, packages))


def has_instance_forward(module: Module) -> bool:
    """Return True if the instance overrides its class's `forward`."""
    forward = getattr(module, get_forward_attribute(module))
    return getattr(forward, "__func__", None) is not type(module).forward
