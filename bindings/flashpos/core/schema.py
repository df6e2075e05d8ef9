"""Derives a torch op's schema from NamedTuple types, and converts between NamedTuples and flat argument lists."""

import typing
from collections.abc import Callable, Iterator
from typing import Any, NamedTuple

from flashpos_kernels.runtime.plan import Written

_SCHEMA_TYPES = {bool: "bool", int: "SymInt", float: "float", str: "str"}

# `make_named_tuple(tuple_type, all_fields)` takes a third of the time of the type's constructor.
make_named_tuple: Callable[..., Any] = tuple.__new__


class SchemaField(NamedTuple):
    name: str
    schema_type: str
    is_optional: bool
    is_mutated: bool


def _is_named_tuple_type(annotation: object) -> bool:
    return hasattr(annotation, "_fields")


def iterate_schema_fields(tuple_type: type) -> Iterator[SchemaField]:
    """Yield the fields of a NamedTuple type, with nested NamedTuples flattened. A type variable is a tensor."""
    for name, annotation in typing.get_type_hints(tuple_type).items():
        if _is_named_tuple_type(annotation):
            yield from iterate_schema_fields(annotation)
            continue
        is_optional = type(None) in typing.get_args(annotation)
        field_type = typing.get_args(annotation)[0] if is_optional else annotation
        is_mutated = typing.get_origin(field_type) is Written
        is_tensor = is_mutated or isinstance(field_type, typing.TypeVar)
        yield SchemaField(name, "Tensor" if is_tensor else _SCHEMA_TYPES[field_type], is_optional, is_mutated)


def format_schema(name: str, fields: list[SchemaField], num_results: int) -> str:
    """Return the schema string for `torch.library`. Each mutated tensor has an alias set of its own."""
    arguments = []
    for index, field in enumerate(fields):
        alias_annotation = f"(a{index}!)" if field.is_mutated else ""
        optional_suffix = "?" if field.is_optional else ""
        arguments.append(f"{field.schema_type}{alias_annotation}{optional_suffix} {field.name}")
    return f"{name}({', '.join(arguments)}) -> ({', '.join(['Tensor'] * num_results)})"


def flatten_tuple(nested: tuple[object, ...]) -> list[Any]:
    """Return the leaves of nested tuples, depth first."""
    values: list[object] = []
    for value in nested:
        values += flatten_tuple(value) if isinstance(value, tuple) else [value]
    return values


def unflatten_tuple(tuple_type: Any, values: Iterator[object]) -> Any:
    """Invert `flatten_tuple`: build a `tuple_type`, consuming only as many `values` as it has leaves."""
    return tuple_type._make(
        unflatten_tuple(annotation, values) if _is_named_tuple_type(annotation) else next(values)
        for annotation in tuple_type.__annotations__.values()
    )
