"""Every public function, class and method has a docstring that names its parameters, and does not return `Any`."""

import functools
import inspect
import re
import typing

import pytest

import flashpos as fp
from support import ROOT

MODULES = [fp, fp.nn, fp.compat, fp.reference, fp.distributed, fp.hf]
# A method is public if it is `forward` or a user page names it. The others are called only inside the package.
USER_DOCS = "\n".join(path.read_text("utf-8") for path in (ROOT / "README.md", *ROOT.glob("docs/*.md")))
PUBLIC_METHOD_NAMES = {"forward", *re.findall(r"[.`]([a-z]\w*)", USER_DOCS)}


def is_defined_in_flashpos(value):
    return getattr(value, "__module__", "").partition(".")[0] == "flashpos"


def list_public_names(module):
    """Return `module.__all__`, or else the functions and classes that `module` defines without a leading underscore."""
    if hasattr(module, "__all__"):
        return module.__all__
    defined_names = [name for name, value in vars(module).items() if inspect.getmodule(value) is module]
    return [name for name in defined_names if not name.startswith("_")]


def get_underlying_function(attribute):
    """Return the function behind a method, class method, static method or property, or None for other attributes."""
    if isinstance(attribute, property):
        attribute = attribute.fget
    elif isinstance(attribute, functools.cached_property):
        attribute = attribute.func
    elif isinstance(attribute, (classmethod, staticmethod)):
        attribute = attribute.__func__
    return attribute if inspect.isfunction(attribute) else None


def iterate_public_methods(cls):
    """Yield (name, function) for the public methods and properties, except overrides of transformers' methods."""
    transformers_bases = [base for base in cls.__mro__ if base.__module__.startswith("transformers.")]
    for name in dir(cls):
        if name not in PUBLIC_METHOD_NAMES or any(name in vars(base) for base in transformers_bases):
            continue
        function = get_underlying_function(inspect.getattr_static(cls, name))
        if function is not None and is_defined_in_flashpos(function):
            yield name, function


def collect_public_objects():
    """Return the public functions, classes and methods by qualified name."""
    objects = {"flashpos.hf.Cache": fp.hf.Cache}  # It is imported lazily, so it is not in `hf.__all__`.
    for module in MODULES:
        for name in list_public_names(module):
            if callable(value := getattr(module, name)):
                objects[f"{module.__name__}.{name}"] = value
    for class_name, value in list(objects.items()):
        if inspect.isclass(value):
            objects |= {f"{class_name}.{name}": method for name, method in iterate_public_methods(value)}
    return objects


PUBLIC_OBJECTS = collect_public_objects()


def get_docstring(value):
    """Return the object's own docstring. A class may document its parameters in `__init__`."""
    docstring = value.__doc__ or ""
    if inspect.isclass(value):
        if docstring.startswith(f"{value.__name__}("):  # `dataclasses` generated it from the signature.
            return ""
        if is_defined_in_flashpos(value.__init__):
            docstring += value.__init__.__doc__ or ""
    return docstring


def find_undocumented_parameters(value):
    documented_words = {"self", "cls", *re.findall(r"\w+", get_docstring(value))}
    parameters = inspect.signature(value).parameters
    return [name for name in parameters if name not in documented_words and not name.startswith("_")]


def has_any_in_return_type(function):
    """Return True if the function or one of its overloads lacks a return annotation, or has `Any` in it."""
    annotations = [inspect.signature(f).return_annotation for f in (function, *typing.get_overloads(function))]
    return any(each is inspect.Signature.empty or re.search(r"\bAny\b", repr(each)) for each in annotations)


@pytest.mark.parametrize("name", PUBLIC_OBJECTS)
def test_docstring_names_every_parameter(name):
    assert get_docstring(PUBLIC_OBJECTS[name]).strip()
    assert find_undocumented_parameters(PUBLIC_OBJECTS[name]) == []


@pytest.mark.parametrize("name", [name for name, value in PUBLIC_OBJECTS.items() if not inspect.isclass(value)])
def test_return_type_has_no_any(name):
    assert not has_any_in_return_type(PUBLIC_OBJECTS[name])


def test_collection_covers_functions_classes_methods_and_properties():
    expected = (
        "attention KVCache KVCache.fork KVCache.lengths nn.Attention.forward compat.flash_attn_func reference.rotate "
        "distributed.deal_heads hf.patch hf.Cache"
    )
    assert {f"flashpos.{name}" for name in expected.split()} <= PUBLIC_OBJECTS.keys()


def test_undocumented_parameter_and_nested_any_are_detected():
    def rotate(q, q_norm) -> tuple[int, typing.Any]:
        """Apply `q_norm`."""

    assert find_undocumented_parameters(rotate) == ["q"]
    assert has_any_in_return_type(rotate)
