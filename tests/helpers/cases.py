"""Seeded random options for the property tests."""

import torch

import flashpos as fp
from support import randn


def sample_attention_options(random, batch, heads, head_dim, device):
    """Return a random subset of the options that every attention function takes."""
    options = {"return_lse": random.random() < 0.5}
    if random.random() < 0.7:
        shape = random.choice([(heads,), (batch, heads)])
        options["alibi_slopes"] = (2 ** (torch.rand(shape) * 4 - 2.5)).to(device)
    if random.random() < 0.4:
        options["window"] = random.choice([None, 0, 5, 40, 10**10]), random.choice([None, 0, 7, 50])
    if random.random() < 0.3:
        options["softcap"] = random.choice([2.0, 50.0])
    if random.random() < 0.3:
        options["sinks"] = randn(heads, device=device)
    if random.random() < 0.3:
        options["scale"] = random.choice([0.3, -0.2, 0.0])
    if random.random() < 0.3:
        rotary_dim = random.choice([head_dim, 8])
        options["rope"] = fp.Rope(head_dim, pairing=random.choice(["half", "interleaved"]), rotary_dim=rotary_dim)
    return options


def sample_key_mask(random, shape, device):
    """Return a random key mask with left and right padding, and sometimes interior padding."""
    key_indices = torch.arange(shape[-1])
    starts, ends = (torch.randint(0, shape[-1] // 2 + 1, (*shape[:-1], 1)) for _ in range(2))
    mask = (key_indices >= starts) & (key_indices < shape[-1] - ends * random.choice([0, 1]))
    return (mask & (torch.rand(shape) < random.choice([1, 1, 0.7, 0.05]))).to(device)
