"""The training loop of both experiments: AdamW with a warmup-stable-decay learning rate schedule."""

from collections.abc import Callable
from typing import NamedTuple

import torch
from rich.progress import Progress
from torch import Tensor

from flashpos_bench.extrapolate.model import Transformer

IGNORE_INDEX = -100
_WARMUP_FRACTION = 0.03
_DECAY_FRACTION = 0.3


class Batch(NamedTuple):
    input_ids: Tensor  # [batch, seq]
    targets: Tensor  # [batch, seq]: the next token, or IGNORE_INDEX.
    first_layer_window_left: int | None = None  # None for full causal attention.


def compute_token_losses(model: Transformer, batch: Batch) -> Tensor:
    """Return the cross-entropy in nats, [batch, seq], with 0 where the target is IGNORE_INDEX."""
    logits = model(batch.input_ids, batch.first_layer_window_left)
    targets = batch.targets.to(logits.device)
    losses = torch.nn.functional.cross_entropy(
        logits.flatten(0, 1), targets.flatten(), ignore_index=IGNORE_INDEX, reduction="none"
    )
    return losses.view_as(targets)


def train_model(
    model: Transformer,
    make_batch: Callable[[float, torch.Generator], Batch],
    *,
    steps: int,
    learning_rate: float,
    seed: int,
    progress: Progress,
    label: str,
) -> None:
    """Train `model` in place.

    `make_batch` receives the fraction of completed steps, and a generator seeded with `seed`, so that every model is
    trained on the same data.
    """
    generator = torch.Generator().manual_seed(seed)
    optimizer = torch.optim.AdamW(model.parameters(), betas=(0.9, 0.98), weight_decay=0.01, fused=True)
    for step in progress.track(range(steps), description=label):
        warmup_scale = (step + 1) / steps / _WARMUP_FRACTION
        decay_scale = (1 - step / steps) / _DECAY_FRACTION
        optimizer.param_groups[0]["lr"] = learning_rate * min(warmup_scale, 1, decay_scale)
        batch = make_batch(step / steps, generator)
        target_count = int((batch.targets != IGNORE_INDEX).sum())
        loss = compute_token_losses(model, batch).sum() / target_count
        optimizer.zero_grad()
        loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
