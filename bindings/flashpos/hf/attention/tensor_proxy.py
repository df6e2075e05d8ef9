"""A base class for lazy tensors, which are materialized only if a model computes with them."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any

import torch
from torch import Tensor

_FORWARDED_OPERATORS = "getitem neg invert add radd sub rsub mul rmul truediv and or eq ne lt le gt ge".split()


def _materialize_proxies(value: Any) -> Any:
    """Return `value` with each proxy replaced by its tensor, inside lists and tuples too."""
    if type(value) in (list, tuple):
        return type(value)(map(_materialize_proxies, value))
    return value.materialize() if isinstance(value, TensorProxy) else value


class TensorProxy:
    """Forwards tensor attributes, operators and torch functions to the result of `materialize`."""

    def materialize(self) -> Tensor:
        raise NotImplementedError

    def __getattr__(self, name: str) -> Any:
        # `copy` and torch.compile may look up a subclass's field before it is set.
        if name.startswith("_") or name in type(self).__annotations__ or not hasattr(torch.Tensor, name):
            raise AttributeError(name)
        return getattr(self.materialize(), name)

    @classmethod
    def __torch_function__(
        cls,
        function: Callable[..., object],
        types: Sequence[type],
        args: Sequence[object] = (),
        kwargs: Mapping[str, object] | None = None,
    ) -> object:
        materialized_kwargs = {name: _materialize_proxies(value) for name, value in (kwargs or {}).items()}
        return function(*_materialize_proxies(args), **materialized_kwargs)


def _build_forwarding_method(method_name: str) -> Callable[..., object]:
    return lambda self, *operands: getattr(self.materialize(), method_name)(*_materialize_proxies(operands))


# Python looks operators up on the class, bypassing `__getattr__`.
for _operator in _FORWARDED_OPERATORS:
    setattr(TensorProxy, f"__{_operator}__", _build_forwarding_method(f"__{_operator}__"))
