"""The `extend` function: validates its arguments, searches, measures, recommends a scheme and writes the outputs."""

import os
import time
from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

import torch

from flashpos.core import validation
from flashpos_bench.common import devices, output_files
from flashpos_bench.extend.checkpoint import find_checkpoint
from flashpos_bench.extend.display import ProgressDisplay, open_progress_display
from flashpos_bench.extend.evaluation_cache import EvaluationCache
from flashpos_bench.extend.evaluator import Evaluator
from flashpos_bench.extend.metrics import EvaluationSpans, measure_passkey_retrieval, measure_perplexities
from flashpos_bench.extend.outputs import OutputPaths
from flashpos_bench.extend.passkeys import DEPTHS, PasskeyPrompt, build_prompts
from flashpos_bench.extend.recommendation import list_failed_criteria, recommend_scheme
from flashpos_bench.extend.result_types import ExtendResults, SchemeResult
from flashpos_bench.extend.schemes import SEARCHED_SCHEME_NAME, ContextExtension, Scheme
from flashpos_bench.extend.search import LongRopeSearch
from flashpos_bench.extend.settings import Settings, resolve_settings
from flashpos_bench.extend.windows import TokenWindows, build_windows
from flashpos_kernels.runtime.error_messages import shorten_errors

StrPath = str | os.PathLike[str]
_DTYPES = {"auto": None, "float32": torch.float32, "bfloat16": torch.bfloat16, "float16": torch.float16}


@shorten_errors()
def extend(
    model: StrPath,
    length: int,
    *,
    text: StrPath | Sequence[StrPath] | None = None,
    out: StrPath | None = None,
    seconds: float | None = None,
    passes: int | None = None,
    windows: int | None = None,
    trials: int | None = None,
    seed: int = 0,
    trained: int | None = None,
    device: str = "auto",
    dtype: str = "auto",
    progress: bool = True,
) -> ExtendResults:
    """Evaluate context-extension schemes on a pretrained model, and recommend one. This is `flashpos extend`.

    A RoPE model is evaluated under each fixed scaling, and under LongRoPE factors from an evolutionary search. An ALiBi
    model is evaluated unmodified and with interpolated slopes. The metrics are held-out perplexity and passkey
    retrieval. The checkpoint is never modified, and its remote code is never run.

    Args:
        model: A model id on the Hugging Face Hub, or a directory with config.json, the weights and a tokenizer.
        length: The target context length in tokens. It must exceed the trained length.
        text: One or more paths of UTF-8 files. By default, Python's language reference and standard library.
        out: The results file, ending in .json. Files with the suffixes .table.md, .png, .fields.json and .search.json
            are written next to it, and the same call resumes from the last of these. With None, nothing is written.
        seconds: The search's time budget. By default, only `passes` limits it.
        passes: The number of forward passes in the search for the long factors, 1 to 100,000. The search for the short
            factors adds a third as many. By default 600 on a GPU, and on a CPU 72, or 40 if `length` > 4096.
        windows: The number of held-out windows, 2 to 1,000. The search uses half as many others. By default 12 on a
            GPU, and on a CPU 5, or 3 if `length` > 4096.
        trials: The number of passkeys per length and depth, 1 to 1,000. By default 8 on a GPU, and 2 on a CPU.
        seed: The random seed of the search and the passkeys, 0 to 2**32 - 1.
        trained: The length that the model was originally trained at, at least 2. By default, read from its config.
        device: "cpu", "cuda", or "auto" for a GPU if one is available.
        dtype: "float32", "bfloat16", "float16" or "auto". "auto" is the checkpoint's 16-bit dtype on a GPU, and
            otherwise float32, with bfloat16 for the search and the passkeys if that is faster and accurate enough.
        progress: Whether to print progress on stderr.

    Returns:
        A dict with the content of the results file. Each estimate in it is a dict of "value", and the "low" and "high"
        ends of a 95% confidence interval. The keys are:

        - "recommended": the name of the recommended scheme; "usable": whether it works without fine-tuning.
        - "fields": the config.json fields that apply it; "section": "text_config" if they belong there, or None.
        - "schemes": by name, each scheme's "perplexity", "passkeys", "fields", "slope_factor" (for ALiBi), "flaws"
          (the usability criteria that it fails) and other metrics. The first is the unmodified model.
        - "best_fixed": the name of the fixed scheme with the lowest perplexity.
        - "search": the search's passes, candidates and seconds, or None for an ALiBi model.
        - "bins", "tail", "depths": the token ranges and passkey depths that the metrics refer to.
        - "model", "revision", "trained_length", "length", "settings", "text", "dtypes", "environment", "cost": the
          inputs and the resources of the run.

    Raises:
        TypeError: If an argument has the wrong type.
        ValueError: If an argument is out of range; the model cannot be loaded, has no scalable position encoding or
            does not fit in GPU memory; the text is too short or not UTF-8; or an output would overwrite an input or
            an unrelated file.
        OSError: If the model directory or a text file does not exist, or an output is not writable.
        ImportError: If transformers is not installed, or `out` is given and matplotlib is not.
    """
    start_time = time.perf_counter()
    device = devices.resolve_device(device)
    length = validation.validate_integer("length", length)
    settings = resolve_settings(device, length, seconds, passes=passes, windows=windows, trials=trials, seed=seed)
    if dtype not in _DTYPES:
        raise ValueError(f"dtype must be one of {', '.join(_DTYPES)}, got {dtype!r}")
    if trained is not None:
        trained = validation.validate_integer("trained", trained, minimum=2)
    if isinstance(text, (str, os.PathLike)):
        text = [text]
    text_paths = [Path(path).expanduser() for path in text or ()]
    output_paths = None if out is None else OutputPaths.from_results_path(Path(out).expanduser())

    checkpoint = find_checkpoint(model)
    extension = ContextExtension(checkpoint, length, trained)
    fixed_schemes = extension.build_fixed_schemes()
    if output_paths:
        output_paths.validate_writable(checkpoint.directory, text_paths)
    cache = EvaluationCache(output_paths.evaluation_cache if output_paths else None)
    tokenizer = checkpoint.load_tokenizer()
    search_window_count = (settings.windows + 1) // 2 if extension.uses_rope else 0
    token_windows = build_windows(tokenizer, text_paths, length, search_window_count, settings.windows)
    prefix_ids = token_windows.prefix_ids
    prompts = build_prompts(tokenizer, prefix_ids, extension.trained_length, length, settings.trials, seed)
    evaluator = Evaluator(checkpoint, cache, device, _DTYPES[dtype])
    try:
        with open_progress_display(progress) as display:
            results = _run_experiment(extension, fixed_schemes, token_windows, prompts, evaluator, settings, display)
    except torch.OutOfMemoryError as error:
        raise ValueError(f"{checkpoint.name} at {length:,} tokens does not fit in the GPU's memory") from error
    finally:
        cache.save_file()
    results["cost"] = {
        "wall_seconds": round(time.perf_counter() - start_time, 1),
        "peak_host_mib": output_files.get_peak_host_mib(),
    }
    if output_paths:
        output_paths.write_results(results)
    return results


def _run_experiment(
    extension: ContextExtension,
    fixed_schemes: dict[str, Scheme],
    windows: TokenWindows,
    prompts_by_length: dict[int, list[PasskeyPrompt]],
    evaluator: Evaluator,
    settings: Settings,
    display: ProgressDisplay,
) -> ExtendResults:
    checkpoint, trained_length, target_length = extension.checkpoint, extension.trained_length, extension.target_length
    display.print_line(
        f"{checkpoint.name} from {trained_length:,} to {target_length:,} tokens, on {windows.metadata['name']}"
    )
    unmodified_name = next(iter(fixed_schemes))
    first_window = (windows.search or windows.held_out)[0]
    evaluator.select_search_dtype(fixed_schemes[unmodified_name], first_window[:trained_length])

    schemes, search_summary = dict(fixed_schemes), None
    if windows.search:
        search = LongRopeSearch(extension, evaluator, settings.seed, display)
        schemes[SEARCHED_SCHEME_NAME], search_summary = search.find_scheme(
            fixed_schemes, windows.search, settings.passes, settings.seconds
        )

    spans = EvaluationSpans(trained_length, target_length)
    passkey_results = measure_passkey_retrieval(evaluator, schemes, prompts_by_length, display)
    perplexity_metrics, best_fixed_name = measure_perplexities(evaluator, schemes, windows, spans, display)
    scheme_results: dict[str, SchemeResult] = {
        name: {
            **perplexity_metrics[name],
            "passkeys": passkey_results[name],
            "fields": scheme.fields,
            "slope_factor": scheme.slope_factor,
            "flaws": [],
        }
        for name, scheme in schemes.items()
    }
    for metrics in scheme_results.values():
        metrics["flaws"] = list_failed_criteria(metrics, scheme_results[unmodified_name], trained_length, target_length)
    recommended_name = recommend_scheme(scheme_results, best_fixed_name)
    dtypes = {"exact": evaluator.report_dtype, "quick": evaluator.search_dtype}
    return {
        "model": checkpoint.name,
        "revision": checkpoint.revision,
        "trained_length": trained_length,
        "length": target_length,
        "recommended": recommended_name,
        "usable": not scheme_results[recommended_name]["flaws"],
        "fields": schemes[recommended_name].fields,
        "section": checkpoint.text_config_key,
        "best_fixed": best_fixed_name,
        "settings": asdict(settings),
        "text": windows.metadata,
        "dtypes": {key: str(dtype).removeprefix("torch.") for key, dtype in dtypes.items()},
        "environment": evaluator.environment | {"threads": torch.get_num_threads()},
        "search": search_summary,
        "bins": list(map(list, spans.bins)),
        "tail": list(spans.last_tokens),
        "depths": list(DEPTHS),
        "schemes": scheme_results,
    }
