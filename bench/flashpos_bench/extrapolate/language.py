"""The perplexity of a byte-level language model past its trained length, before and after a short fine-tune."""

import copy
import functools
import math
from dataclasses import dataclass
from typing import TypedDict

import torch
from rich.progress import Progress
from torch import Tensor

import flashpos as fp
from flashpos_bench.extrapolate.model import ModelSize, PositionEncoding, Transformer
from flashpos_bench.extrapolate.training import Batch, compute_token_losses, train_model

_VOCAB_SIZE = 256
_POSITION_BIN_COUNT = 16
_BIGRAM_SMOOTHING = 0.01
_ENCODINGS = {
    "RoPE": PositionEncoding(rope=True),
    "sinusoidal": PositionEncoding(sinusoidal=True),
    "ALiBi": PositionEncoding(alibi=True),
}


@dataclass(frozen=True)
class LanguageSettings:
    """The field names are keys of the results file."""

    trained_length: int = 256
    target_length: int = 1024
    steps: int = 2400
    fine_tune_steps: int = 30
    tokens_per_step: int = 512
    learning_rate: float = 3e-3
    fine_tune_learning_rate: float = 5e-4
    most_test_tokens: int = 32_768  # The maximum number of held-out tokens to evaluate.
    size: ModelSize = ModelSize(layers=2, width=96, heads=4, head_dim=32, hidden=256)  # noqa: RUF009 (it is frozen)


QUICK_SETTINGS = LanguageSettings(
    trained_length=16,
    target_length=64,
    steps=30,
    fine_tune_steps=2,
    tokens_per_step=128,
    learning_rate=2e-2,
    most_test_tokens=256,
    size=ModelSize(layers=1, width=32, heads=2, head_dim=16, hidden=32),
)


class _Perplexities(TypedDict):
    at_trained_length: float
    at_target_length: float
    by_position: list[float]


def _slice_windows(data: Tensor, starts: Tensor, length: int) -> Batch:
    windows = data[starts[:, None] + torch.arange(length + 1)].long()
    return Batch(windows[:, :-1], windows[:, 1:])


def _sample_windows(
    data: Tensor, length: int, tokens_per_step: int, _step_fraction: float, generator: torch.Generator
) -> Batch:
    batch_size = max(tokens_per_step // length, 1)
    return _slice_windows(data, torch.randint(len(data) - length, (batch_size,), generator=generator), length)


@torch.no_grad()
def _compute_loss_by_position(model: Transformer, data: Tensor, length: int, settings: LanguageSettings) -> Tensor:
    """Return the [length] losses, averaged over consecutive windows that each start without context."""
    batch_size = max(settings.tokens_per_step // length, 1)
    starts = torch.arange(0, len(data) - length, length)
    batches = (_slice_windows(data, batch_starts, length) for batch_starts in starts.split(batch_size))
    return torch.cat([compute_token_losses(model, batch) for batch in batches]).mean(0)


def _measure_perplexities(model: Transformer, data: Tensor, settings: LanguageSettings) -> _Perplexities:
    short_losses = _compute_loss_by_position(model, data, settings.trained_length, settings)
    long_losses = _compute_loss_by_position(model, data, settings.target_length, settings)
    return {
        "at_trained_length": math.exp(short_losses.mean()),
        "at_target_length": math.exp(long_losses.mean()),
        "by_position": [math.exp(bin_losses.mean()) for bin_losses in long_losses.tensor_split(_POSITION_BIN_COUNT)],
    }


def compute_bigram_perplexity(train_data: Tensor, test_data: Tensor) -> float:
    """Return the perplexity of a bigram model, the baseline that needs no position encoding."""
    bigram_ids = train_data[:-1].int() * _VOCAB_SIZE + train_data[1:]
    counts = torch.bincount(bigram_ids, minlength=_VOCAB_SIZE**2).view(_VOCAB_SIZE, _VOCAB_SIZE)
    probabilities = torch.nn.functional.normalize(counts + _BIGRAM_SMOOTHING, p=1, dim=1)
    return math.exp(-probabilities[test_data[:-1].long(), test_data[1:].long()].log().mean())


def _build_variants(name: str, model: Transformer, settings: LanguageSettings) -> dict[str, Transformer]:
    """Return `model` by name and, if it uses RoPE, a copy of it with each scaling."""
    variants = {name: model}
    if not _ENCODINGS[name].rope:
        return variants
    factor = settings.target_length / settings.trained_length
    for scaling_name, scaling in (
        ("linear", fp.Linear(factor)),
        ("NTK-aware", fp.NTKAware(factor)),
        ("YaRN", fp.YaRN(factor, settings.trained_length)),
    ):
        scaled_model = copy.deepcopy(model)
        scaled_model.set_rope_scaling(scaling)
        variants[f"{name}, {scaling_name}"] = scaled_model
    return variants


def run_experiment(
    train_data: Tensor, held_out_data: Tensor, settings: LanguageSettings, seed: int, device: str, progress: Progress
) -> dict[str, object]:
    """Train one model per position encoding, and return each variant's perplexities before and after fine-tuning."""
    # Whole windows of the target length, so that both lengths are scored on the same bytes when one divides the other.
    window_count = max(min(len(held_out_data) - 1, settings.most_test_tokens) // settings.target_length, 1)
    test_data = held_out_data[: window_count * settings.target_length + 1]
    bigram_perplexity = compute_bigram_perplexity(train_data, test_data)

    perplexities = {}
    for name, encoding in _ENCODINGS.items():
        model = Transformer(_VOCAB_SIZE, settings.size, encoding, seed).to(device)
        train_model(
            model,
            functools.partial(_sample_windows, train_data, settings.trained_length, settings.tokens_per_step),
            steps=settings.steps,
            learning_rate=settings.learning_rate,
            seed=seed,
            progress=progress,
            label=name,
        )
        for variant_name, variant in _build_variants(name, model, settings).items():
            perplexities[variant_name] = {"as_trained": _measure_perplexities(variant, test_data, settings)}
            train_model(
                variant,
                functools.partial(_sample_windows, train_data, settings.target_length, settings.tokens_per_step),
                steps=settings.fine_tune_steps,
                learning_rate=settings.fine_tune_learning_rate,
                seed=seed + 1,
                progress=progress,
                label=f"{variant_name}: fine-tune",
            )
            perplexities[variant_name]["fine_tuned"] = _measure_perplexities(variant, test_data, settings)
    failed_names = [
        name for name in _ENCODINGS if perplexities[name]["as_trained"]["at_trained_length"] >= bigram_perplexity
    ]
    return {
        "trained_bytes": len(train_data),
        "tested_bytes": len(test_data) - 1,
        "bigram_perplexity": bigram_perplexity,
        "did_not_learn": failed_names,
        "models": perplexities,
    }
