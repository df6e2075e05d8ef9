"""Detects third-party monkey patches of transformers' attention code, which a patched model would silently bypass.

The checks run at every call, since a function can be replaced after `patch`.
"""

import functools
import inspect
import sys
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor
from torch.nn import Module

from flashpos.core.torch_private import assume_constant_result
from flashpos.hf.patching.attribute_edits import is_library_function
from flashpos.hf.patching.rotary import RotaryFunction
from flashpos.hf.transformers_private import (
    ATTENTION_FUNCTION_NAMES,
    ATTENTION_METHOD_NAMES,
    ROTATION_FUNCTION_NAMES,
    is_transformers_class,
)
from flashpos.schemes.alibi import alibi_slopes

# Python modules whose `apply_rotary_pos_emb` is a faster equivalent of transformers'.
_EQUIVALENT_ROTARY_MODULES = "liger_kernel.transformers.rope", "flashpos.compat.rotary"


def reject_replaced_attention(module: Module, extra_function_names: tuple[str, ...] = ()) -> None:
    """Raise ValueError if the attention module's class, one of its methods or a function it calls was replaced."""
    module_class = type(module)
    modeling_module = sys.modules[module_class.__module__]
    function_names = (*ATTENTION_FUNCTION_NAMES, *extra_function_names)
    methods = [getattr(module_class, name, None) for name in ATTENTION_METHOD_NAMES]
    functions = [getattr(modeling_module, name, None) for name in function_names]
    names = (*ATTENTION_METHOD_NAMES, *function_names)
    replaced_name = _find_replaced_name(modeling_module.__file__, names, *methods, *functions)
    if replaced_name or not is_transformers_class(module_class):
        owner = module_class.__module__ if replaced_name in function_names else module_class.__name__
        raise ValueError(
            f"{owner}.{replaced_name or '__class__'} has been replaced, and a patched model would not run it: restore "
            "transformers' original, or leave this model unpatched"
        )


def get_replaced_rotary_function(module: Module) -> RotaryFunction | None:
    """Return the `apply_rotary_pos_emb` of the module's modeling file if it or one of its helpers was replaced."""
    modeling_module = sys.modules[type(module).__module__]
    functions = [getattr(modeling_module, name, None) for name in ROTATION_FUNCTION_NAMES]
    return functions[0] if _find_replaced_name(modeling_module.__file__, ROTATION_FUNCTION_NAMES, *functions) else None


@assume_constant_result
def _find_replaced_name(source_file: str | None, names: tuple[str, ...], *functions: object) -> str:
    """Take `functions` as arguments, so that torch.compile guards on them as it would in the unpatched model."""
    return _find_replaced_name_cached(source_file, names, functions)


@functools.lru_cache(maxsize=256)
def _find_replaced_name_cached(source_file: str | None, names: tuple[str, ...], functions: tuple[Any, ...]) -> str:
    """Return the name of the first function that is neither the original nor a known equivalent, or ""."""
    for name, function in zip(names, functions, strict=True):
        if function is None or _is_original(function, name, source_file):
            continue
        defining_module = getattr(function, "__globals__", {}).get("__name__")
        if name == "apply_rotary_pos_emb" and defining_module in _EQUIVALENT_ROTARY_MODULES:
            return ""  # It calls none of the helpers that follow it in `names`.
        if name != "build_alibi_tensor" or not _builds_standard_alibi_bias(function):
            return name
    return ""


def _is_original(function: Callable[..., object], name: str, source_file: str | None) -> bool:
    """Return True if `function` is transformers' definition of `name` in `source_file`.

    `is_library_function` alone would accept another family's function, or edited source executed in the same globals.
    """
    if isinstance(function, Module) and hasattr(function, "kernel_layer_name"):
        # The `kernels` package, if it is installed, wraps the function in a module.
        function = inspect.getclosurevars(type(function).forward).nonlocals.get("func", function)
    code = getattr(inspect.unwrap(function), "__code__", None)
    if code is None or not is_library_function(function):
        return False
    return (code.co_name, code.co_filename) == (name, source_file)


def _builds_standard_alibi_bias(build_bias: Callable[[Tensor, int, torch.dtype], Tensor]) -> bool:
    """Compare with BLOOM's bias. The second length exceeds any trained length, to detect position interpolation."""
    for num_heads, length in ((12, 9), (2, 2**17)):
        mask = torch.ones(1, length, dtype=torch.int64, device="cpu").index_fill(1, torch.tensor(2, device="cpu"), 0)
        expected = alibi_slopes(num_heads, device="cpu")[:, None, None] * (mask.cumsum(1) - 1) * mask
        actual = build_bias(mask, num_heads, torch.float32)
        if actual.shape != expected.shape or not actual.allclose(expected, rtol=1e-5, atol=0):
            return False
    return True
