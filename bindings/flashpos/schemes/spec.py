"""A RoPE's spec: its parameters serialized as a string, and the M-RoPE axes that they determine.

torch ops take only tensors and plain values, and a compiled graph must be self-contained, so ops identify a RoPE by
its spec. The spec is also the cache key of its frequency table.
"""

import ast
import dataclasses
import functools
from collections.abc import Mapping
from typing import NamedTuple

import torch

from flashpos.core.torch_private import assume_constant_result, specialize_scalar
from flashpos.schemes.scalings import SCALINGS, Scaling

DEFAULT_BASE = 10_000.0
# The spec of a `RopeTables` omits these fields.
_DEFAULT_FIELDS = {"base": DEFAULT_BASE, "sections": None, "cycled": False}
_SCALING_FIELD_NAMES = {
    name: [field.name for field in dataclasses.fields(scaling_class)] for name, scaling_class in SCALINGS.items()
}


class ParsedSpec(NamedTuple):
    """The arguments of a `Rope`, in the order in which its spec lists them."""

    head_dim: int
    pairing: str
    base: float
    rotary_dim: int
    sections: tuple[int, ...] | None
    cycled: bool
    scaling: Scaling | None


def _specialize_numbers(value: object) -> object:
    """Make each number in nested tuples a constant: a dynamic compile traces even default arguments as symbols."""
    if not torch.compiler.is_compiling():
        return value
    if isinstance(value, tuple):
        return tuple(_specialize_numbers(item) for item in value)
    return specialize_scalar(value) if isinstance(value, (int, float)) else value


@assume_constant_result
def _format_constant(value: object) -> str:
    return repr(value)


def format_spec(fields: Mapping[str, object], scaling: Scaling | None) -> str:
    """Serialize `scaling` and the other `fields` of a RoPE as a Python literal."""
    scaling_literal = None
    if scaling is not None:
        class_name = type(scaling).__name__
        scaling_fields = tuple((name, getattr(scaling, name)) for name in _SCALING_FIELD_NAMES[class_name])
        scaling_literal = class_name, scaling_fields
    return _format_constant(_specialize_numbers((tuple(fields.items()), scaling_literal)))


@functools.lru_cache(maxsize=1024)
def parse_spec(spec: str) -> ParsedSpec:
    """Deserialize a result of `format_spec`."""
    fields, scaling_literal = ast.literal_eval(spec)
    scaling = None
    if scaling_literal is not None:
        class_name, scaling_fields = scaling_literal
        scaling = SCALINGS[class_name](**dict(scaling_fields))
    arguments = dict([*_DEFAULT_FIELDS.items(), *fields])
    return ParsedSpec(**arguments, scaling=scaling)


def compute_position_axes(rotary_dim: int, sections: tuple[int, ...] | None, cycled: bool) -> list[int]:
    """Return each pair's M-RoPE position axis: 0, 1 or 2."""
    pairs = range(rotary_dim // 2)
    if sections is None:
        return [0 for _ in pairs]
    if cycled:
        return [pair % 3 if pair < 3 * sections[pair % 3] else 0 for pair in pairs]
    return [axis for axis, pair_count in enumerate(sections) for _ in range(pair_count)]
