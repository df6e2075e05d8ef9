"""`refresh_norms` resumes ALiBi's tile pruning only while no alias of the keys exists outside the cache."""

import pytest
import torch

import flashpos as fp
from support import DEVICE, make_random_qkv, requires_gpu

pytestmark = pytest.mark.filterwarnings("error:refresh_norms")

LENGTH = 160
# With a slope of 1, tile pruning skips this slot unless its key norm is large.
DISTANT_SLOT = 40
ALIAS_FACTORIES = {
    "tensor": lambda keys: keys,
    "data": lambda keys: keys.data,
    "view": lambda keys: keys[:, 1:],
    "dlpack": torch.from_dlpack,
    "storage": lambda keys: keys.untyped_storage(),
}


def is_pruning_enabled(cache):
    return cache.storage.norm_floor.item() == 0 and bool(cache.key_norms.isfinite().all())


@pytest.mark.parametrize("make_alias", ALIAS_FACTORIES.values(), ids=ALIAS_FACTORIES)
@pytest.mark.parametrize("name", ["keys", "key_scales"])
def test_refresh_norms_enables_pruning_only_after_the_alias_is_deleted(make_alias, name):
    dtype = torch.float16 if name == "keys" else torch.float8_e4m3fn
    cache = fp.KVCache(1, 32, 1, 16, dtype=dtype, device=DEVICE)
    alias = make_alias(getattr(cache, name))
    with pytest.warns(RuntimeWarning, match=f"cache.{name} or an alias"):
        assert cache.refresh_norms() is False
    assert not is_pruning_enabled(cache)
    del alias
    with torch.inference_mode():
        assert cache.refresh_norms() is True
    assert is_pruning_enabled(cache)


def test_assigned_keys_count_as_an_alias():
    cache, keys = fp.KVCache(1, 32, 1, 16), torch.zeros(1, 32, 1, 16)
    cache.keys = keys
    with pytest.warns(RuntimeWarning, match="alias"):
        assert not cache.refresh_norms()
    assert cache.keys is keys
    cache.keys = torch.from_numpy(keys.numpy())
    with pytest.warns(RuntimeWarning, match="another library"):
        assert not cache.refresh_norms()
    cache.keys = keys.clone()
    assert cache.refresh_norms()


@pytest.mark.parametrize("is_compiled", [False, True])
@pytest.mark.parametrize("is_alias_deleted", [False, True])
def test_dominant_key_written_through_an_alias_is_attended(kernels, small_tiles, is_alias_deleted, is_compiled):
    q, k, v = make_random_qkv(1, LENGTH, LENGTH, 1, 1, 16)
    slopes = torch.ones(1, device=DEVICE)
    cache = fp.KVCache(1, LENGTH, 1, 16, device=DEVICE)

    def run_step(q, k, v):
        return fp.cached_attention(q, k, v, cache, alibi_slopes=slopes)

    run_step = torch.compile(run_step, backend="aot_eager", fullgraph=True) if is_compiled else run_step
    fp.append_to_cache(None, k[:, :-2], v[:, :-2], cache)
    run_step(q[:, -2:-1], k[:, -2:-1], v[:, -2:-1])
    alias = cache.keys.data
    with pytest.warns(RuntimeWarning, match="pruning off"):
        cache.refresh_norms()
    alias[0, DISTANT_SLOT] = k[0, DISTANT_SLOT] = q[0, -1] * 800 / q[0, -1].square().sum()
    if is_alias_deleted:
        del alias
        assert cache.refresh_norms()
    torch.testing.assert_close(run_step(q[:, -1:], k[:, -1:], v[:, -1:])[0, 0], v[0, DISTANT_SLOT])
    assert is_pruning_enabled(cache) == is_alias_deleted


@requires_gpu
def test_captured_write_disables_pruning_at_each_replay():
    cache, graph = fp.KVCache(1, 32, 1, 16, device=DEVICE), torch.cuda.CUDAGraph()
    cache.keys.fill_(1)
    with torch.cuda.graph(graph):
        cache.keys.fill_(2)
    assert cache.refresh_norms()
    graph.replay()
    assert not is_pruning_enabled(cache)
