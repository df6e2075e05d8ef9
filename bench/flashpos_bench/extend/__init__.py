"""`flashpos extend`: evaluates context-extension schemes on a pretrained model, and recommends one."""

from typing import TYPE_CHECKING

if TYPE_CHECKING:
    from flashpos_bench.extend.run import extend

__all__ = ["extend"]


def __getattr__(name: str) -> object:
    """Import `extend` lazily, because the command line imports this package and must not import torch."""
    if name != "extend":
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    from flashpos_bench.extend.run import extend

    return extend
