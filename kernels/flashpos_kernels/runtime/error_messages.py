"""Bounds the length of error messages, which can quote values of any size from a user's file."""

import contextlib
from collections.abc import Iterator

_MAX_LENGTH = 2000
_PREFIX_LENGTH, _SUFFIX_LENGTH = 200, 160


def shorten_message(message: str) -> str:
    """Omit the middle of a long message. Both ends are kept, since the cause can precede or follow a quoted value."""
    if len(message) <= _MAX_LENGTH:
        return message
    omitted_count = len(message) - _PREFIX_LENGTH - _SUFFIX_LENGTH
    return f"{message[:_PREFIX_LENGTH]}[{omitted_count:,} characters omitted]{message[-_SUFFIX_LENGTH:]}"


@contextlib.contextmanager
def shorten_errors() -> Iterator[None]:
    """Shorten the message of any exception that is raised, and those of its causes, which a traceback also prints."""
    try:
        yield
    except Exception as error:
        chained: BaseException | None = error
        while chained is not None:
            chained.args = tuple(shorten_message(arg) if isinstance(arg, str) else arg for arg in chained.args)
            chained = chained.__cause__ or chained.__context__
        raise
