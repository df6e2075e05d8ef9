"""A pickled cache holds the tokens within its lengths, and no others."""

import copy
import io
import pickle

import pytest
import torch

import flashpos as fp
from flashpos.core.fp8 import view_fp8_as_uint8
from support import DEVICE, make_random_qkv

CACHE_OPTIONS_BY_KIND = {
    "contiguous": {},
    "fp8": {"dtype": torch.float8_e4m3fn},
    "paged": {"page_size": 16, "num_pages": 7},
    "block table": {"page_size": 16, "num_pages": 7, "block_table": [[4, 0, 2], [5, 1, 6]]},
}
# The value of the tokens that a pickle must not contain.
SENTINEL = 1234.5


def make_cache(kind):
    options = dict(CACHE_OPTIONS_BY_KIND[kind])
    if "block_table" in options:
        options["block_table"] = torch.tensor(options["block_table"], dtype=torch.int32, device=DEVICE)
    return fp.KVCache(2, 48, 1, 16, device=DEVICE, **options)


def clone_contents(cache):
    tensors = cache.storage.keys, cache.values, cache.storage.key_scales, cache.value_scales
    return [view_fp8_as_uint8(x).clone() for x in tensors if x is not None]


@pytest.mark.parametrize("kind", CACHE_OPTIONS_BY_KIND)
@pytest.mark.parametrize("operation", ["reset", "truncate", "keep", "lengths"])
def test_discarded_tokens_are_not_stored(kind, operation):
    cache, clean_cache = make_cache(kind), make_cache(kind)
    _, k, v = make_random_qkv(2, 20, 20, 1, 1, 16)
    discarded_tokens = torch.full((15, 1, 16), SENTINEL, device=DEVICE)
    for target_cache in (cache, clean_cache):
        fp.append_to_cache(None, k, v, target_cache, new_lengths=[20, 0 if operation == "reset" else 20])
    parents = list(range(-1, 14)) if operation == "keep" else None
    fp.append_to_cache(
        None, discarded_tokens, discarded_tokens, cache, sequences=[1], new_lengths=[15], parents=parents
    )
    discard_functions = {
        "reset": lambda: cache.reset(1),
        "truncate": lambda: cache.truncate(20),
        "keep": lambda: cache.keep([1], [[]]),
        "lengths": lambda: cache.lengths.fill_(20),
    }
    discard_functions[operation]()

    contents_before, file = clone_contents(cache), io.BytesIO()
    torch.save(cache, file)
    assert discarded_tokens[0, 0].cpu().numpy().tobytes() not in file.getvalue()
    restored = torch.load(io.BytesIO(file.getvalue()), weights_only=False)
    assert all(map(torch.equal, clone_contents(restored), clone_contents(clean_cache)))
    assert not (restored.key_norms.nan_to_num(posinf=0) > SENTINEL).any()
    for unchanged_cache in (cache, copy.copy(cache), copy.deepcopy(cache)):
        assert all(map(torch.equal, clone_contents(unchanged_cache), contents_before))

    qkv = make_random_qkv(2, 14, 14, 1, 1, 16)
    restored.reserve(48)
    torch.testing.assert_close(fp.cached_attention(*qkv, restored), fp.cached_attention(*qkv, clean_cache))


def test_shared_page_is_stored_up_to_its_longest_sequence():
    cache = fp.KVCache(2, 48, 1, 16, page_size=16, num_pages=3, device=DEVICE)
    _, k, v = make_random_qkv(None, 12, 12, 1, 1, 16)
    fp.append_to_cache(None, k, v, cache, sequences=[0], new_lengths=[12])
    cache.fork(0, 1, length=5)
    cache.truncate(9)
    restored, qkv = pickle.loads(pickle.dumps(cache)), make_random_qkv(2, 1, 1, 1, 1, 16)
    assert restored.values.count_nonzero() == 9 * 16
    torch.testing.assert_close(fp.cached_attention(*qkv, restored), fp.cached_attention(*qkv, cache))


def test_memory_outside_an_assigned_view_is_not_stored():
    cache, buffer = fp.KVCache(1, 16, 1, 16), torch.full((2, 1, 16, 1, 16), SENTINEL)
    cache.values = buffer[0].zero_()
    assert buffer[1, 0, 0].numpy().tobytes() not in pickle.dumps(cache)
