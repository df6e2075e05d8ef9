"""Text corpora for the experiments: the user's files, or text that ships with Python."""

import sysconfig
from collections.abc import Iterator
from pathlib import Path

# Bounds the memory for a large corpus. A run uses far fewer characters.
_MAX_CHARACTERS = 32_000_000


def load_python_reference() -> str:
    """Return the language reference that `help()` shows.

    Paragraphs are deduplicated: the topics overlap, which would leak training text into the held-out split.
    """
    from pydoc_data.topics import topics

    paragraphs = (" ".join(paragraph.split()) for topic in topics.values() for paragraph in topic.split("\n\n"))
    return "\n".join(dict.fromkeys(paragraphs))


def iterate_stdlib_sources() -> Iterator[str]:
    """Yield the source of each top-level module of the standard library, largest first."""
    module_paths = Path(sysconfig.get_path("stdlib")).glob("*.py")
    return map(read_text_file, sorted(module_paths, key=lambda path: (-path.stat().st_size, path.name)))


def read_text_file(path: Path) -> str:
    """Return up to `_MAX_CHARACTERS` of a file. Raise ValueError if it is blank or not UTF-8 text."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            text = file.read(_MAX_CHARACTERS)
    except UnicodeDecodeError as error:
        raise ValueError(f"{path} is not UTF-8 text ({error.reason}): save it as UTF-8") from error
    if "\0" in text:
        raise ValueError(f"{path} is not UTF-8 text (it has null bytes): save it as UTF-8")
    if not text.strip():
        raise ValueError(f"{path} is empty")
    return text
