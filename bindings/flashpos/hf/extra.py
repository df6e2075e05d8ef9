"""Lazy import of transformers, the optional dependency in the `hf` extra."""

from types import ModuleType


def import_transformers() -> ModuleType:
    """Return the transformers module, or raise an ImportError that says how to install it."""
    try:
        import transformers
    except ImportError as error:
        raise ImportError("flashpos.hf needs transformers, from the `hf` extra: pip install 'flashpos[hf]'") from error
    return transformers
