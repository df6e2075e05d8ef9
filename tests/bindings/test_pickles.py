"""Pickles from earlier versions load with all their state, and new ones refer only to public names.

The files were written with torch 2.11 and transformers 5.17, with the expected outputs beside each object. Those named
`0.1` and `12a5e0a` have no format version. In the later ones, each object is stored by `pickle` and by `torch.save`.
"""

import copy
import inspect
import io
import itertools
import lzma
import operator
import pickle
import pickletools
import subprocess
import sys

import pytest
import torch
import transformers

import flashpos as fp
from support import DEVICE, ROOT, make_random_qkv
from tiny_models import FAMILIES, assert_outputs_close, make_input_ids, make_tiny_config, make_tiny_model

VERSIONS = ["12a5e0a", "v1"]
LOADERS = ["pickle", "torch"]
CACHE_KINDS = """contiguous paged block_table fp8_own_scales fp8_given_scales forked reserved lengths_edited windowed
tree keys_exposed failed""".split()
MODEL_KINDS = "llama llama_rope bloom bloom_slopes mpt llama_built bloom_built bloom_head llama_rope_head".split()
INPUT_IDS = torch.tensor([[1, 2, 3, 4]])


def load_test_data(name, version="0.1"):
    return pickle.loads(lzma.decompress((ROOT / f"tests/data/{name}_{version}.pickle.xz").read_bytes()))


def load_object(case, loader, device="cpu"):
    if loader == "pickle":
        return pickle.loads(case["pickle"])
    return torch.load(io.BytesIO(case["torch"]), map_location=device, weights_only=False)


def find_private_names(value):
    """Return the flashpos globals in a pickle of `value` that are not public. Protocol 2 has each in one opcode."""
    opcodes = pickletools.genops(pickle.dumps(value, protocol=2))
    names = {argument.replace(" ", ".") for opcode, argument, _ in opcodes if opcode.name == "GLOBAL"}
    modules = fp, fp.nn, fp.compat, fp.hf, fp.serialization
    public = {f"{module.__name__}.{name}" for module in modules for name in module.__all__}
    public_prefixes = "flashpos.serialization.hf_", "flashpos.reference.", "flashpos.distributed."
    return {name for name in names - public if name.startswith("flashpos") and not name.startswith(public_prefixes)}


def round_trip_pickle(value):
    """Return `value` after a pickle round trip, and check that the pickle has only public names."""
    assert not find_private_names(value)
    return pickle.loads(pickle.dumps(value))


def build_unpatched_model(model):
    """Build a new model with `model`'s weights: transformers' attention does not run from another release's pickle."""
    result = transformers.AutoModelForCausalLM.from_config(copy.deepcopy(model.config), attn_implementation="eager")
    result.load_state_dict(model.state_dict())
    return result.eval()


def test_schemes_module_and_functions_from_release_0_1_load():
    stored = load_test_data("values")
    assert (
        stored["rope"] == fp.Rope.from_spec(stored["rope"].spec) == fp.Rope(8, pairing="half", scaling=fp.YaRN(4.0, 16))
    )
    assert stored["scaling"] == fp.Llama3(8.0, 16)
    assert_outputs_close(stored["layer"](stored["x"]), stored["out"])
    q = stored["x"][:, :, None]
    rotated_q = fp.apply_rope(q, None, stored["tables"])[0] * stored["rope"].amplitude
    assert_outputs_close(rotated_q, fp.apply_rope(q, None, stored["rope"])[0])
    names = "attention", "apply_rope", "cached_attention", "merge_attention", "sinusoidal", "alibi_slopes"
    assert stored["functions"] == [*(getattr(fp, name) for name in names), fp.compat.flash_attn_func]


@torch.no_grad()
@pytest.mark.parametrize("name", ["llama", "bloom", "mpt"])
def test_patched_model_from_release_0_1_gets_the_current_patch(name):
    model, logits = load_test_data("models")[name]
    packed_logits = model(INPUT_IDS.repeat(1, 2), position_ids=torch.arange(4).repeat(1, 2)).logits
    assert_outputs_close(packed_logits, logits.repeat(1, 2, 1))
    unpatched = fp.hf.unpatch(copy.deepcopy(model))
    assert not any(module._forward_pre_hooks or "forward" in vars(module) for module in unpatched.modules())
    baseline = build_unpatched_model(unpatched)
    assert_outputs_close(baseline(INPUT_IDS).logits, logits)
    actual_tokens = model.generate(INPUT_IDS, max_new_tokens=3, use_cache=True)
    assert torch.equal(actual_tokens, baseline.generate(INPUT_IDS, max_new_tokens=3, use_cache=True))


@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("version", VERSIONS)
def test_stored_ropes_modules_and_functions_load(version, loader):
    stored = load_test_data("values", version)
    for loaded_rope, expected in zip(load_object(stored["ropes"], loader), stored["rotated"], strict=True):
        for rope in (loaded_rope, round_trip_pickle(loaded_rope)):
            assert_outputs_close(fp.apply_rope(stored["x"], None, rope)[0], expected)
    for loaded_module, expected in zip(load_object(stored["modules"], loader), stored["outputs"], strict=True):
        for module in (loaded_module, round_trip_pickle(loaded_module)):
            module.load_state_dict(loaded_module.state_dict())
            assert_outputs_close(module(stored["x"][:, :, 0]), expected)
    rotary_embedding = round_trip_pickle(load_object(stored["rotary"], loader))
    assert_outputs_close(rotary_embedding(stored["qkv"]), stored["rotated_qkv"])
    for name, function in load_object(stored["callables"], loader).items():
        assert function is operator.attrgetter(name)(fp)
        assert isinstance(function, type) or round_trip_pickle(function) is function


def describe_cache(cache):
    lengths = cache.storage.lengths.tolist()
    return {"lengths": lengths, "free_pages": cache.free_pages, "failed": cache.failed.tolist()}


@pytest.mark.parametrize(
    ("kind", "version", "loader"),
    # These held fp8 tensors, which torch cannot read with `pickle.loads`.
    [
        (kind, version, loader)
        for kind, version, loader in itertools.product(CACHE_KINDS, VERSIONS, LOADERS)
        if not (kind.startswith("fp8") and (version, loader) == ("12a5e0a", "pickle"))
    ],
)
def test_stored_cache_continues(kind, version, loader):
    case = load_test_data("caches", version)[kind]
    loaded = load_object(case, loader, DEVICE)
    for cache in (round_trip_pickle(loaded), copy.deepcopy(loaded), loaded):
        assert describe_cache(cache) == case["before"]
        if case["keep"]:
            with pytest.raises(ValueError, match="path"):
                cache.keep([0], [[1, 2]])
            cache.keep(None, case["keep"])
        options = case["options"] | {"alibi_slopes": case["options"]["alibi_slopes"].to(cache.device)}
        output = fp.cached_attention(*(x.to(cache.device) for x in case["step"]), cache, **options)
        tolerance = 1e-4 if cache.device.type == "cpu" else 2e-2
        torch.testing.assert_close(output.cpu(), case["output"], rtol=tolerance, atol=tolerance, equal_nan=True)
        assert describe_cache(cache) == case["after"]
        assert bool(cache.storage.norm_floor.isinf()) == (kind == "keys_exposed")


@torch.no_grad()
@pytest.mark.parametrize("loader", LOADERS)
@pytest.mark.parametrize("version", ["0.1", *VERSIONS])
@pytest.mark.parametrize("kind", ["full", "window", "empty"])
def test_stored_hf_cache_continues(kind, version, loader):
    case = load_test_data("hf_caches", version)[kind]
    assert case["dropped"] == (kind == "window")
    model = transformers.AutoModelForCausalLM.from_config(
        make_tiny_config(case["family"], hidden_size=16, vocab_size=16)
    )
    model.load_state_dict(case["weights"])
    fp.hf.patch(model.eval())
    cache_keyword = "cache" if "cache" in inspect.signature(model.forward).parameters else "past_key_values"
    loaded = load_object(case, loader)
    for cache in (round_trip_pickle(loaded), loaded):
        assert cache.get_seq_length() == case["length"]
        assert_outputs_close(model(torch.tensor([[1, 2]]), **{cache_keyword: cache}).logits, case["logits"])


@torch.no_grad()
@pytest.mark.parametrize("loader", LOADERS)  # `pickle` ran before generate(), and `torch.save` after it.
@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("kind", MODEL_KINDS)
def test_stored_patched_model_keeps_its_outputs_and_options(kind, version, loader):
    case = load_test_data("models", version)[kind]
    loaded = load_object(case, loader)
    for model in (round_trip_pickle(loaded), loaded):
        packed_logits = model(INPUT_IDS.repeat(1, 2), position_ids=torch.arange(4).repeat(1, 2)).logits
        assert_outputs_close(packed_logits, case["logits"].repeat(1, 2, 1))
        assert torch.equal(model.generate(INPUT_IDS, max_new_tokens=3, use_cache=True), case["tokens"])
        if "head" not in kind:
            assert ("capture=False" in fp.hf.why_uncaptured(model)) == (kind in ("llama_rope", "bloom_slopes"))
        if "rope" in kind:
            assert fp.hf.rope_from_config(model.config) == fp.Rope(8, pairing="half", base=50, scaling=fp.Linear(2))
        if "slopes" in kind:
            assert fp.hf.slopes_from_config(model.config, device="cpu").tolist() == [2.0, 0.75]
        if "built" in kind:
            model.set_attn_implementation("eager")
        else:
            fp.hf.unpatch(model.base_model if "head" in kind else model)
        assert b"flashpos" not in pickle.dumps(model)
        assert_outputs_close(build_unpatched_model(model)(INPUT_IDS).logits, case["unpatched_logits"])


@torch.no_grad()
@pytest.mark.parametrize("version", VERSIONS)
def test_decoder_stored_without_its_head_loads(version):
    case = load_test_data("models", version)["llama"]
    assert_outputs_close(round_trip_pickle(pickle.loads(case["decoder"]))(INPUT_IDS).last_hidden_state, case["hidden"])


@torch.no_grad()
@pytest.mark.parametrize("version", VERSIONS)
@pytest.mark.parametrize("kind", ["patched_first", "wrapped_first"])
def test_stored_peft_model_generates_repeatedly(kind, version):
    case = load_test_data("peft_models", version)[kind]
    loaded = load_object(case, "pickle")
    for model in (loaded, loaded, round_trip_pickle(loaded)):
        assert torch.equal(model.generate(input_ids=INPUT_IDS, max_new_tokens=3), case["tokens"])


@pytest.mark.parametrize("version", VERSIONS)
def test_new_process_imports_transformers_only_for_a_model(version):
    program = f"""
import lzma, pickle, sys, torch, flashpos
def load_test_data(name):
    return pickle.loads(lzma.open(f"{{sys.argv[1]}}/{{name}}_{version}.pickle.xz").read())
pickle.loads(load_test_data("caches")["forked"]["pickle"])
assert "transformers" not in sys.modules
case = load_test_data("models")["bloom_built"]
logits = pickle.loads(case["pickle"])(torch.tensor({INPUT_IDS.tolist()})).logits
torch.testing.assert_close(logits, case["logits"], rtol=1e-4, atol=1e-4)
"""
    subprocess.run([sys.executable, "-c", program, ROOT / "tests/data"], check=True)


@torch.no_grad()
@pytest.mark.parametrize("name", FAMILIES)
def test_new_pickle_of_a_model_and_its_output_has_no_private_name(name):
    model, input_ids = fp.hf.patch(make_tiny_model(name)), make_input_ids(1, 3)
    output = model.generate(input_ids, max_new_tokens=2, return_dict_in_generate=True)
    restored_model, _ = round_trip_pickle((model, output))
    assert_outputs_close(restored_model(input_ids).logits, model(input_ids).logits)


def test_private_name_is_detected():
    assert find_private_names(fp.KVCache(1, 1, 1, 1).storage.tensors)


def test_weights_only_requires_safe_globals():
    rope, file = fp.Rope(8, pairing="half", scaling=fp.YaRN(4.0, 16)), io.BytesIO()
    torch.save((rope, fp.KVCache(1, 16, 1, 8, page_size=16)), file)
    with pytest.raises(pickle.UnpicklingError):
        torch.load(io.BytesIO(file.getvalue()), weights_only=True)
    with torch.serialization.safe_globals([fp.Rope, fp.YaRN, fp.KVCache]):
        assert torch.load(io.BytesIO(file.getvalue()), weights_only=True)[0] == rope


def test_weights_only_loads_ropes_without_a_format_version():
    case = load_test_data("values", "12a5e0a")["ropes"]
    expected = load_object(case, "torch")
    safe_globals = [(type(rope), f"flashpos.schemes.rope.{type(rope).__name__}") for rope in expected]
    scalings = [type(rope.scaling) for rope in expected if getattr(rope, "scaling", None)]
    safe_globals += [(scaling, f"flashpos.schemes.scalings.{scaling.__name__}") for scaling in scalings]
    with torch.serialization.safe_globals(safe_globals):
        assert torch.load(io.BytesIO(case["torch"]), weights_only=True)[:-1] == expected[:-1]


def test_newer_format_is_rejected():
    create_object, arguments, state = fp.Linear(2.0).__reduce_ex__(4)
    with pytest.raises(ValueError, match=r"format version 2.*upgrade flashpos"):
        create_object(*arguments).__setstate__(state | {"flashpos_format_version": 2})
    with pytest.raises(ValueError, match=r"'Axial'.*upgrade flashpos"):
        create_object("Axial")


class LabeledCache(fp.KVCache):
    pass


def test_round_trip_preserves_subclass_attributes_and_shared_lengths():
    first, second = LabeledCache(1, 16, 1, 16, device=DEVICE), fp.KVCache(1, 16, 1, 16, device=DEVICE)
    first.label, second.lengths = "layer 0", first.lengths
    first, second = round_trip_pickle((first, second))
    fp.cached_attention(*make_random_qkv(1, 3, 3, 1, 1, 16), first)
    assert (type(first), first.label, second.lengths.tolist()) == (LabeledCache, "layer 0", [3])


@pytest.mark.parametrize("clone", [round_trip_pickle, copy.deepcopy])
def test_cache_restored_in_inference_mode_works_outside_it(clone):
    cache = fp.KVCache(1, 16, 1, 16, device=DEVICE)
    with torch.inference_mode():
        restored = clone(cache)
    qkv = make_random_qkv(1, 3, 3, 1, 1, 16)
    assert_outputs_close(fp.cached_attention(*qkv, restored), fp.cached_attention(*qkv, cache))
    restored.truncate(1)
    assert restored.lengths.tolist() == [1]


def test_getsource_finds_public_objects():
    for value in (fp.KVCache, fp.Rope, fp.attention, fp.hf.patch, fp.compat.flash_attn_func):
        assert f" {value.__name__}" in inspect.getsource(value)
