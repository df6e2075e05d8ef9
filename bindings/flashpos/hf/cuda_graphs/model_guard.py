"""A guard on everything that a CUDA graph freezes of a model: module attributes, code and tensor addresses."""

import itertools
import operator
import sys
from collections.abc import Iterable

import torch
from torch import Tensor
from torch.nn import Module
from transformers import PreTrainedConfig

from flashpos.core.torch_private import has_global_forward_hooks

_VALUE_TYPES = frozenset({type(None), bool, int, float, str, torch.dtype, torch.device})


class ModelGuard:
    """A snapshot of a decoder, with a fast check for changes since it was taken.

    `fingerprint` is equal for snapshots that one graph can serve. It keeps no tensor alive, but the guard does. Tensor
    contents are not guarded, since each replay reads them.
    """

    def __init__(self, decoder: Module) -> None:
        self.fingerprint: list[object] = []
        self._live_views: list[Iterable[object]] = []  # Each reflects later changes to a dict, list or set.
        self._tensors: list[Tensor] = []
        self._objects_by_id: dict[int, object] = {}  # Modules and configs.
        self._has_global_hooks = has_global_forward_hooks()
        self._add_value(decoder)

        # Guard the code: the namespaces of the objects' classes, and of the Python modules that define them.
        self._classes = self._collect_classes()
        classes = dict.fromkeys(self._classes)
        python_modules = dict.fromkeys(sys.modules.get(cls.__module__, sys) for cls in classes)
        for namespace in (*classes, *python_modules):
            members = vars(namespace).values()
            self._live_views.append(members)
            self.fingerprint += [(id(member), member) for member in members if callable(member)]

        self._items, self._addresses = self._collect_items(), self._collect_addresses()
        # A replay is launched before `is_current` is checked, so its memory must stay allocated even if that fails.
        self._retained_tensors = [tensor.detach() for tensor in self._tensors]

    def is_current(self) -> bool:
        """Return True if nothing guarded has changed. It runs at every decode step, so all of its loops are in C."""
        items = self._collect_items()
        return (
            len(items) == len(self._items)
            and all(map(operator.is_, items, self._items))
            and self._collect_addresses() == self._addresses
            and self._collect_classes() == self._classes
            and has_global_forward_hooks() == self._has_global_hooks
        )

    def _add_value(self, value: object) -> None:
        add_to_fingerprint = self.fingerprint.append
        if type(value) in _VALUE_TYPES:
            add_to_fingerprint(value)
        elif isinstance(value, dict):
            self._live_views.append(value.values())
            add_to_fingerprint(tuple(value))
            for item in value.values():
                self._add_value(item)
        elif isinstance(value, (list, set, tuple)):
            self._live_views.append(value)
            add_to_fingerprint(len(value))
            for item in value:
                self._add_value(item)
        elif type(value) is Tensor or type(value) is torch.nn.Parameter:
            self._tensors.append(value)
            add_to_fingerprint((value.data_ptr(), value.shape, value.stride(), value.dtype, value.device))
        elif isinstance(value, (Module, PreTrainedConfig)):
            add_to_fingerprint(type(value))
            if id(value) not in self._objects_by_id:
                self._objects_by_id[id(value)] = value
                self._add_value(vars(value))
        else:
            # The id is compared first, so the object's `__eq__` never runs. The reference prevents reuse of the id.
            add_to_fingerprint((id(value), None if isinstance(value, Tensor) else value))

    def _collect_classes(self) -> list[type]:
        return list(map(type, self._objects_by_id.values()))

    def _collect_items(self) -> list[object]:
        return list(itertools.chain.from_iterable(self._live_views))

    def _collect_addresses(self) -> list[int]:
        return list(map(Tensor.data_ptr, self._tensors))
