"""The `--device` option of the commands that run models."""

import enum
from typing import Annotated

import typer


class Device(enum.StrEnum):
    auto = "auto"
    cpu = "cpu"
    cuda = "cuda"


DeviceOption = Annotated[Device, typer.Option(help="auto selects a GPU if one is available.")]


def resolve_device(device: str) -> str:
    """Return "cuda" or "cpu" for a value of `--device`."""
    import torch

    if device not in list(Device):
        raise ValueError(f"device must be one of {', '.join(Device)}, got {device!r}")
    if device == Device.cuda and not torch.cuda.is_available():
        raise ValueError("--device cuda needs a GPU, but torch.cuda.is_available() is False: use --device cpu")
    return "cuda" if device != Device.cpu and torch.cuda.is_available() else "cpu"
