"""The packed documents of the model call that is running on this thread.

Only mask builders may depend on it for results: gradient checkpointing reruns a layer after the call has returned.
"""

import threading
from collections.abc import Callable
from typing import NamedTuple

from torch import Tensor

_thread_state = threading.local()


class PackedCall(NamedTuple):
    # [batch, tokens].
    shape: tuple[int, ...]
    # True at each token, after a row's first, that starts a document. None if the call is known to be unpacked.
    document_starts: Tensor | None
    # The arguments that `document_starts` was derived from.
    markers: tuple[object, ...] = ()


def get_packed_call() -> PackedCall | None:
    return getattr(_thread_state, "call", None)


def get_document_starts(batch_size: int, num_tokens: int) -> Tensor | None:
    """Return the running call's `document_starts` if it has this shape, and otherwise None."""
    call = get_packed_call()
    return call.document_starts if call is not None and call.shape == (batch_size, num_tokens) else None


def run_packed_call[Result](
    call: PackedCall | None, function: Callable[..., Result], /, *args: object, **kwargs: object
) -> Result:
    """Return `function(*args, **kwargs)`, with `call` as this thread's running call."""
    previous_call = get_packed_call()
    _thread_state.call = call
    try:
        return function(*args, **kwargs)
    finally:
        _thread_state.call = previous_call
