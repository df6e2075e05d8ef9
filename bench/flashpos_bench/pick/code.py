"""Formats a position encoding as a Python example."""

import dataclasses
from collections.abc import Mapping

import flashpos as fp

_SLOPES_ARGUMENT = "alibi_slopes=slopes.to(q.device)"


def _format_constructor(instance: object, arguments: Mapping[str, object]) -> str:
    keywords = ", ".join(f"{name}={value}" for name, value in arguments.items())
    return f"fp.{type(instance).__name__}({keywords})"


def _format_rope(rope: fp.Rope) -> str:
    arguments: dict[str, object] = {"head_dim": rope.head_dim, "pairing": f'"{rope.pairing}"', "base": rope.base}
    if rope.rotary_dim != rope.head_dim:
        arguments["rotary_dim"] = rope.rotary_dim
    if rope.sections is not None:
        arguments |= {"sections": rope.sections, "cycled": rope.cycled}
    if dataclasses.is_dataclass(rope.scaling):
        values = {field: getattr(rope.scaling, field.name) for field in dataclasses.fields(rope.scaling)}
        non_default_values = {field.name: value for field, value in values.items() if value != field.default}
        arguments["scaling"] = _format_constructor(rope.scaling, non_default_values)
    return _format_constructor(rope, arguments)


def _format_example(lines: list[str], attention_argument: str, scale: float | None) -> str:
    arguments = attention_argument if scale is None else f"{attention_argument}, scale={scale}"
    return "\n".join(["import flashpos as fp", "", *lines, f"# out = fp.attention(q, k, v, causal=True, {arguments})"])


def format_rope_example(rope: fp.Rope, target_length: int, scale: float | None) -> str:
    lines = [f"rope = {_format_rope(rope)}"]
    if rope.depends_on_length:
        comment = "# For a KV cache, whose keys need one set of frequencies."
        lines.append(f"pinned = rope.at_length({target_length})  {comment}")
    return _format_example(lines, "rope=rope", scale)


def format_alibi_example(num_heads: int, max_bias: float, slope_factor: float, scale: float | None) -> str:
    line = f"slopes = fp.alibi_slopes({num_heads}, max_bias={max_bias})"
    if slope_factor != 1:
        line += f" * {slope_factor}"
    return _format_example([line], _SLOPES_ARGUMENT, scale)


def format_custom_slopes_example(slopes: list[float], scale: float | None) -> str:
    return "import torch\n" + _format_example([f"slopes = torch.tensor({slopes})"], _SLOPES_ARGUMENT, scale)
