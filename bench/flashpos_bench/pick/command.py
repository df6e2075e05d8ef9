"""The command line of `flashpos pick`."""

from pathlib import Path
from typing import Annotated

import typer

from flashpos_bench.pick.budget import Budget


def run_pick_command(
    config: Annotated[Path | None, typer.Argument(help="A model's config.json, or its directory.")] = None,
    trained: Annotated[int | None, typer.Option(help="The trained length. By default, the config's.")] = None,
    target: Annotated[int | None, typer.Option(help="The target length. By default, the config's.")] = None,
    budget: Annotated[Budget, typer.Option(help="The training budget.")] = Budget.none,
    pairing: Annotated[str | None, typer.Option(help="half or interleaved. By default, the model's or half.")] = None,
    head_dim: Annotated[int | None, typer.Option(help="The head size, without a config.", show_default="128")] = None,
    heads: Annotated[
        int | None, typer.Option(min=1, help="The number of heads, without a config.", show_default="32")
    ] = None,
    base: Annotated[float | None, typer.Option(help="The RoPE base, without a config.", show_default="10000")] = None,
) -> None:
    """Recommend a position encoding, with the reason, the flashpos code and the transformers config fields."""
    import flashpos as fp
    from flashpos_bench.common.model_scheme import read_model_scheme
    from flashpos_bench.pick.recommendation import format_markdown, recommend_for_lengths, recommend_for_model

    if config is not None:
        if (head_dim, heads, base) != (None, None, None):
            raise ValueError("--head-dim, --heads and --base come from the config: omit them")
        recommendation = recommend_for_model(read_model_scheme(config, pairing), trained, target, budget)
    elif trained is not None and target is not None:
        head_dim = 128 if head_dim is None else head_dim
        base = 10_000.0 if base is None else base
        rope = fp.Rope(head_dim, pairing=pairing or "half", base=base)
        recommendation = recommend_for_lengths(trained, target, budget, rope, heads or 32)
    else:
        raise ValueError("pick needs a model's config, or both --trained and --target")
    typer.echo(format_markdown(recommendation))
