"""Finds the tiles that ALiBi tile pruning skips, by tracing the forward kernel in Triton's interpreter."""

import multiprocessing
from concurrent.futures import ProcessPoolExecutor
from typing import NamedTuple

from flashpos_bench.simulation.interpreter import use_interpreter


class HeadTiles(NamedTuple):
    tile_count: int
    skipped_tiles: list[tuple[range, range]]  # (query range, key range)


def trace_tiles(slopes: list[float], length: int, head_dim: int, scale: float | None) -> list[HeadTiles]:
    """Return each head's tiles for causal attention on unit-normal q and k."""
    import torch

    import flashpos as fp
    from flashpos_bench.simulation.counts import count_work

    q, k = torch.randn(2, 1, length, len(slopes), head_dim, generator=torch.Generator().manual_seed(0))

    def collect_visited_tiles(skip_tiles: bool) -> list[set[tuple[range, range]]]:
        with count_work() as counts:
            fp.attention(q, k, k, causal=True, scale=scale, alibi_slopes=torch.tensor(slopes), skip_tiles=skip_tiles)
        return [
            {(visit.queries, visit.keys) for visit in counts.visits if visit.head == head}
            for head in range(len(slopes))
        ]

    without_pruning = collect_visited_tiles(skip_tiles=False)
    with_pruning = collect_visited_tiles(skip_tiles=True)
    return [
        HeadTiles(len(all_tiles), list(all_tiles - visited_tiles))
        for all_tiles, visited_tiles in zip(without_pruning, with_pruning, strict=True)
    ]


def trace_tiles_in_subprocess(slopes: list[float], length: int, head_dim: int, scale: float | None) -> list[HeadTiles]:
    """Run `trace_tiles` in a new process: one that has loaded Triton's compiler cannot switch to the interpreter."""
    with ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), use_interpreter) as executor:
        return executor.submit(trace_tiles, slopes, length, head_dim, scale).result()
