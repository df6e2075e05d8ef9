"""The pickle format: a stable name for each class, and a versioned state with explicit keys.

Stored names and state keys are part of the format. They stay as they are when a class or an attribute is renamed.
"""

import copy
import copyreg
import dataclasses
from collections.abc import Callable
from typing import Any, ClassVar, Self, SupportsIndex

import torch

type State = dict[str, Any]

FORMAT_VERSION = 1
VERSION_KEY = "flashpos_format_version"
PUBLIC_MODULE = "flashpos.serialization"

stored_classes: dict[str, type["Serializable"]] = {}
stored_functions: dict[str, Callable[..., object]] = {}
# `flashpos.serialization` fills the next two, since they need the layers above this one.
# By stored name, the function that restores an object from a state without a version.
legacy_loaders: dict[str, Callable[[Any, State], None]] = {}
# Functions that import the modules which `import flashpos` leaves out.
lazy_importers: list[Callable[[], None]] = []


def find_stored[Value](registry: dict[str, Value], stored_name: str) -> Value:
    """Return `registry[stored_name]`, importing the lazily loaded modules first if it is missing."""
    if stored_name not in registry:
        for import_modules in lazy_importers:
            import_modules()
    if stored_name not in registry:
        raise ValueError(f"the pickle holds an unknown object, {stored_name!r}: upgrade flashpos to load it")
    return registry[stored_name]


def create_object(stored_name: str) -> object:
    """Return an uninitialized instance of the class with `stored_name`, whose state the unpickler then sets."""
    return object.__new__(find_stored(stored_classes, stored_name))


create_object.__module__ = PUBLIC_MODULE


def store_function_as[Function: Callable[..., object]](stored_name: str) -> Callable[[Function], Function]:
    """Make pickles refer to a private function as `flashpos.serialization.<stored_name>`."""

    def register_function(function: Function) -> Function:
        function.__module__, function.__qualname__ = PUBLIC_MODULE, stored_name
        stored_functions[stored_name] = function
        return function

    return register_function


class Serializable:
    """A class that is pickled by the `stored_name` in its class statement.

    Setting `__module__` instead would break `inspect.getsource`.
    """

    _stored_name: ClassVar[str] = ""

    def __init_subclass__(cls, stored_name: str | None = None, **options: object) -> None:
        super().__init_subclass__(**options)
        if stored_name is not None:
            cls._stored_name, stored_classes[stored_name] = stored_name, cls

    def _export_state(self) -> State:
        raise NotImplementedError

    def _import_state(self, state: State) -> None:
        """Restore the attributes. An object in `state` that refers back to this one may still be uninitialized."""
        raise NotImplementedError

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[object, ...]:
        if stored_classes.get(self._stored_name) is type(self):
            return create_object, (self._stored_name,), self.__getstate__()
        # A user's subclass is stored under its own name.
        return copyreg.__newobj__, (type(self),), self.__getstate__()  # type: ignore[attr-defined]

    def __getstate__(self) -> State:
        return self._export_state() | {VERSION_KEY: FORMAT_VERSION}

    def __setstate__(self, state: State) -> None:
        state = dict(state)
        version = state.pop(VERSION_KEY, None)
        if version == FORMAT_VERSION:
            self._import_state(state)
        elif version is not None:
            raise ValueError(
                f"the pickled {self._stored_name} has format version {version!r}, and this release reads versions up "
                f"to {FORMAT_VERSION}: upgrade flashpos to load it"
            )
        elif self._stored_name in legacy_loaders:
            legacy_loaders[self._stored_name](self, state)
        else:  # The loader of the object that holds this one reads these attributes.
            vars(self).update(state)


class SerializableObject(Serializable):
    """A serializable class whose `copy` and `deepcopy` keep all attributes, including caches that a pickle omits."""

    def __copy__(self) -> Self:
        result = object.__new__(type(self))
        vars(result).update(vars(self))
        return result

    def __deepcopy__(self, memo: dict[int, object]) -> Self:
        result = memo[id(self)] = object.__new__(type(self))
        vars(result).update(copy.deepcopy(vars(self), memo))
        return result


class SerializableValue(SerializableObject):
    """A public dataclass, whose state is the arguments of its constructor."""

    def _export_state(self: Any) -> State:
        derived_names = {field.name for field in dataclasses.fields(self) if not field.init}
        return {name: value for name, value in vars(self).items() if name not in derived_names}

    def _import_state(self, state: State) -> None:
        public_class: Any = stored_classes[self._stored_name]
        vars(self).update(state)  # With the attributes of a subclass.
        names = [field.name for field in dataclasses.fields(public_class) if field.init and field.name in state]
        public_class.__init__(self, **{name: state[name] for name in names})


class SerializableModule(Serializable, torch.nn.Module):
    """A module with the state of `torch.nn.Module`. A subclass must translate its private attributes to stable keys."""

    def _export_state(self) -> State:
        state: State = torch.nn.Module.__getstate__(self)
        return state

    def _import_state(self, state: State) -> None:
        torch.nn.Module.__setstate__(self, state)


def get_extra_attributes(instance: object, plain_instance: object) -> State:
    """Return the attributes that a subclass or a caller has added: those that `plain_instance` lacks."""
    return {name: value for name, value in vars(instance).items() if name not in vars(plain_instance)}
