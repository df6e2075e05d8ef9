"""Arrival counters, by which a program learns that it finished last and may read what the other programs wrote.

A counter is an int32 that is 0 between launches. No program waits on it, so no scheduling order can deadlock.
"""

import triton
import triton.language as tl


@triton.jit
def arrive_on_counters(
    counters: tl.tensor,
    first_index: tl.tensor,
    first_expected: tl.tensor,
    second_index: tl.tensor,
    second_expected: tl.tensor,
    NUM_THREADS: tl.constexpr,
) -> tuple[tl.tensor, tl.tensor]:
    """Increment two counters in one atomic. Return, for each, whether this was the last of its expected arrivals.

    A counter with 0 expected arrivals is skipped. The last arrival resets its counter.

    Threads 0 and 1 arrive for the whole program. The first barrier and the release order every thread's accesses before
    the arrival. The acquire and the second barrier order later accesses after all earlier arrivals.
    """
    thread = tl.arange(0, NUM_THREADS)  # One element for each thread, so that no atomic is replicated.
    pointers = counters + tl.where(thread == 0, first_index, second_index)
    expected = tl.where(thread == 0, first_expected, tl.where(thread == 1, second_expected, 0))
    tl.debug_barrier()
    earlier_arrivals = tl.atomic_add(pointers, 1, expected > 0, sem="acq_rel", scope="gpu")
    is_last = (expected > 0) & (earlier_arrivals == expected - 1)
    # One reduction broadcasts both flags: bit 0 for the first counter, and bit 1 for the second.
    is_last_bits = tl.sum(tl.where(is_last, thread + 1, 0))
    tl.debug_barrier()
    tl.store(pointers, 0, is_last)
    return (is_last_bits & 1) != 0, (is_last_bits & 2) != 0
