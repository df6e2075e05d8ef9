"""Reads a user's JSON file, with limits on size and nesting. It is in the lowest package, since all three use it."""

import itertools
import json
from pathlib import Path
from typing import Any

MAX_FILE_MIB = 32
# Copying or printing a value also recurses, so the parser's own recursion limit is not enough.
MAX_NESTING_DEPTH = 64


def _exceeds_max_depth(content: dict[str, object]) -> bool:
    containers: list[dict[str, object] | list[object]] = [content]
    for _ in range(MAX_NESTING_DEPTH):
        contents = (container.values() if isinstance(container, dict) else container for container in containers)
        children = itertools.chain.from_iterable(contents)
        containers = [child for child in children if isinstance(child, (dict, list))]
    return bool(containers)


def read_json_object(path: Path, description: str, **hooks: Any) -> dict[str, Any]:
    """Return the JSON object in the file `path`. `hooks` are keyword arguments of `json.loads`.

    Raise ValueError if the file holds anything else or exceeds a limit. The message starts with `description`.
    """
    subject = f"{description} {path}"
    max_bytes = MAX_FILE_MIB * 2**20
    with path.open("rb") as file:
        # The read is bounded, since a device file or a pipe reports no size.
        data = file.read(max_bytes + 1)
    if len(data) > max_bytes:
        raise ValueError(f"{subject} is larger than the limit of {MAX_FILE_MIB} MiB")
    depth_error = ValueError(f"{subject} is nested deeper than the limit of {MAX_NESTING_DEPTH} levels")
    try:
        content = json.loads(data, **hooks)
    except RecursionError:
        raise depth_error from None
    except (json.JSONDecodeError, UnicodeDecodeError) as error:
        raise ValueError(f"{subject} is not JSON: {error}") from None
    except ValueError as error:
        raise ValueError(f"{subject} has a bad number: {error}") from None
    if not isinstance(content, dict):
        raise ValueError(f"{subject} must hold a JSON object, got a {type(content).__name__}")
    if _exceeds_max_depth(content):
        raise depth_error
    return content
