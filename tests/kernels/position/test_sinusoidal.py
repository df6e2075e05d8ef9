"""The sinusoidal encoding kernel: values, strided in-place updates and autograd."""

import pytest
import torch

import flashpos as fp
from support import DTYPES, assert_accurate, randn


@pytest.mark.parametrize(("length", "dim"), [(0, 8), (1, 1), (40, 6), (17, 301), (3, 512)])
def test_table_matches_float64_reference(device, memory_checks, length, dim):
    fp.sinusoidal(1, 2, device=device)
    exact = fp.reference.sinusoidal(length, dim, base=500.0, dtype=torch.float64, device=device)
    torch.testing.assert_close(fp.sinusoidal(length, dim, base=500.0, device=device).double(), exact, rtol=0, atol=1e-6)


@pytest.mark.parametrize("dtype", DTYPES)
@pytest.mark.parametrize("as_tensor", [False, True])
def test_add_to_strided_view_at_large_positions(device, memory_checks, dtype, as_tensor):
    base_tensor = randn(19, 2, 300, dtype=dtype, device=device)
    original, x = base_tensor.clone(), base_tensor[..., 3:273].transpose(0, 1)
    positions = torch.randint(0, 10**7, (2, 19), device=device) if as_tensor else 10**7
    encoding = fp.reference.sinusoidal(19, 270, dtype=torch.float64, device=device, positions=positions)
    baseline, exact = x + encoding.to(dtype), x + encoding
    assert_accurate(fp.add_sinusoidal(x, positions), baseline, exact)
    assert torch.equal(base_tensor, original)
    assert fp.add_sinusoidal_(x, positions) is x
    assert_accurate(x, baseline, exact)
    assert torch.equal(base_tensor[..., :3], original[..., :3])
    assert torch.equal(base_tensor[..., 273:], original[..., 273:])


def test_in_place_add_is_one_launch_and_propagates_gradients(kernels):
    leaf = randn(2, 3, 8).requires_grad_()
    x = leaf * 3
    fp.add_sinusoidal_(x)
    x.square().sum().backward()
    assert kernels == ["sinusoidal_kernel"]
    torch.testing.assert_close(leaf.grad, 6 * x)


def test_in_place_add_increments_version_counter(device):
    x = randn(1, 3, 8, device=device).requires_grad_().exp()
    fp.add_sinusoidal_(x.detach())
    with pytest.raises(RuntimeError, match="modified by an inplace operation"):
        x.sum().backward()
