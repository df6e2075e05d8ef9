"""The copy task: accuracy at repeating random strings, past the trained length.

A sequence is a concatenation of strings, each written twice. No delimiter marks the start of a copy and the string
lengths vary, so no fixed offset solves the task: the model needs an induction head.
"""

import functools
import math
from dataclasses import dataclass

import torch
from rich.progress import Progress

from flashpos_bench.extrapolate.model import ModelSize, PositionEncoding, Transformer
from flashpos_bench.extrapolate.training import IGNORE_INDEX, Batch, train_model

# A model with a lower accuracy at the trained length is reported as not having learned the task.
_MIN_LEARNED_ACCURACY = 0.9
_ENCODINGS = {
    "RoPE": PositionEncoding(rope=True),
    "ALiBi": PositionEncoding(alibi=True),
    "RoPE + ALiBi": PositionEncoding(rope=True, alibi=True),
}
# The first symbols of a copy only identify the string. Three of 256 symbols are rarely ambiguous among thousands.
_PREFIX_LENGTH = 3
_INITIAL_LENGTH = 32
# The start and end of each curriculum, as fractions of the training steps.
_WINDOW_SCHEDULE = 0.12, 0.38
_LENGTH_SCHEDULE = 0.33, 0.82


@dataclass(frozen=True)
class CopySettings:
    """The field names are keys of the results file."""

    trained_length: int = 512
    target_length: int = 2048
    steps: int = 2600
    tokens_per_step: int = 512
    learning_rate: float = 3e-3
    symbols: int = 256  # The vocabulary size.
    short_string: int = 32  # The string length of the "short_strings" evaluation.
    test_tokens: int = 8192
    size: ModelSize = ModelSize(layers=4, width=64, heads=4, head_dim=32, hidden=64)  # noqa: RUF009 (it is frozen)


QUICK_SETTINGS = CopySettings(
    trained_length=16,
    target_length=64,
    steps=12,
    tokens_per_step=64,
    symbols=16,
    short_string=6,
    test_tokens=128,
    size=ModelSize(layers=4, width=16, heads=2, head_dim=16, hidden=16),
)


def make_copy_batch(
    string_lengths: list[int], length: int, vocab_size: int, prefix_length: int, generator: torch.Generator
) -> Batch:
    """Return one sequence per string length. The targets are each copy's symbols after its first `prefix_length`."""
    input_rows, target_rows = [], []
    for string_length in string_lengths:
        string_count = math.ceil(length / (2 * string_length))
        strings = torch.randint(vocab_size, (string_count, string_length), generator=generator)
        input_ids = strings.repeat(1, 2)
        targets = torch.full_like(input_ids, IGNORE_INDEX)
        targets[:, string_length + prefix_length - 1 : -1] = strings[:, prefix_length:]
        input_rows.append(input_ids.flatten()[:length])
        target_rows.append(targets.flatten()[:length])
    return Batch(torch.stack(input_rows), torch.stack(target_rows))


def _interpolate_geometrically(initial: int, final: int, schedule: tuple[float, float], step_fraction: float) -> int:
    """Return a value that grows from `initial` to `final` while `step_fraction` is within `schedule`."""
    start, end = schedule
    exponent = min(max((step_fraction - start) / (end - start), 0), 1)
    return round(initial * (final / initial) ** exponent)


def make_curriculum_batch(settings: CopySettings, step_fraction: float, generator: torch.Generator) -> Batch:
    """Return the training batch for when `step_fraction` of the steps are complete.

    Two curricula make the task learnable in minutes, and both end well before training does. Sequences start short,
    where attention is cheap. The first layer starts with a window of one previous token, which forms the previous-token
    head of the induction circuit: without it, the RoPE model stays near chance accuracy for the whole run.
    """
    initial_length = min(_INITIAL_LENGTH, settings.trained_length)
    length = _interpolate_geometrically(initial_length, settings.trained_length, _LENGTH_SCHEDULE, step_fraction)
    window_left = None
    if step_fraction < _WINDOW_SCHEDULE[1]:
        window_left = _interpolate_geometrically(1, 4 * _INITIAL_LENGTH, _WINDOW_SCHEDULE, step_fraction)
    batch_size = max(settings.tokens_per_step // length, 1)
    min_string_length = max(_PREFIX_LENGTH, length // 16)
    string_lengths = torch.randint(min_string_length, length // 2 + 1, (batch_size,), generator=generator).tolist()
    prefix_length = 1 if length < 2 * _INITIAL_LENGTH else 2
    batch = make_copy_batch(string_lengths, length, settings.symbols, prefix_length, generator)
    return batch._replace(first_layer_window_left=window_left)


@torch.no_grad()
def _measure_accuracy(model: Transformer, string_length: int, length: int, settings: CopySettings, seed: int) -> float:
    generator = torch.Generator().manual_seed(seed)
    correct_count = target_count = 0
    for _ in range(max(settings.test_tokens // length, 1)):
        input_ids, targets, _ = make_copy_batch([string_length], length, settings.symbols, _PREFIX_LENGTH, generator)
        correct_count += int((model(input_ids).argmax(-1).cpu() == targets).sum())
        target_count += int((targets != IGNORE_INDEX).sum())
    return correct_count / target_count


def _get_evaluation_lengths(settings: CopySettings) -> list[int]:
    extra_length = settings.target_length - settings.trained_length
    return sorted({settings.trained_length + extra_length * twelfths // 12 for twelfths in (0, 1, 2, 4, 8, 12)})


def run_experiment(settings: CopySettings, seed: int, device: str, progress: Progress) -> dict[str, object]:
    """Train one model per position encoding, and return its accuracy at each evaluation length."""
    lengths = _get_evaluation_lengths(settings)
    short_string = min(settings.short_string, settings.trained_length // 2)
    accuracies = {}
    for name, encoding in _ENCODINGS.items():
        model = Transformer(settings.symbols, settings.size, encoding, seed).to(device)
        train_model(
            model,
            functools.partial(make_curriculum_batch, settings),
            steps=settings.steps,
            learning_rate=settings.learning_rate,
            seed=seed,
            progress=progress,
            label=name,
        )
        accuracies[name] = {
            "one_string": [_measure_accuracy(model, length // 2, length, settings, seed + 1) for length in lengths],
            "short_strings": [_measure_accuracy(model, short_string, length, settings, seed + 1) for length in lengths],
        }
    # Index 0 is the trained length.
    failed_names = [
        name
        for name, by_task in accuracies.items()
        if min(by_length[0] for by_length in by_task.values()) < _MIN_LEARNED_ACCURACY
    ]
    return {"lengths": lengths, "short_string": short_string, "did_not_learn": failed_names, "models": accuracies}
