"""Records what each launch of a dry run passes to the CUDA driver: its grid, scalars, addresses and tensor maps."""

import contextlib
import ctypes
import re
import struct
from collections.abc import Iterator, Sequence
from pathlib import Path
from typing import NamedTuple

# A parameter in a kernel's PTX signature: its width in bits, and "[128]" if it is a tensor map.
_PTX_PARAMETER = re.compile(r"\.param (?:\.align \d+ )?\.[a-z](\d+) [^\n]*?_param_\d+(\[128\])?")
_TENSOR_MAP_BYTES = 128
# These mirror `struct tensor_map` and `on_launch` in null_cuda.c.
_TENSOR_MAP_STRUCT = struct.Struct("Q8x4Q5I5I3I")
_LaunchCallback = ctypes.CFUNCTYPE(
    None, ctypes.c_void_p, ctypes.POINTER(ctypes.c_uint), ctypes.POINTER(ctypes.c_void_p)
)


class TensorMap(NamedTuple):
    """The arguments of cuTensorMapEncodeTiled: innermost axis first, and strides in bytes from the second axis on."""

    base: int
    shape: tuple[int, ...]
    strides: tuple[int, ...]
    box: tuple[int, ...]
    element_type: int
    swizzle: int


class DriverLaunch(NamedTuple):
    name: str
    grid: tuple[int, ...]
    num_threads: int
    shared_bytes: int
    parameters: list[int | TensorMap]  # A float is given as its bit pattern.


def _read_parameter(address: int, num_bytes: int) -> int | TensorMap:
    data = ctypes.string_at(address, num_bytes)
    if num_bytes <= 8:
        return int.from_bytes(data, "little", signed=True)
    base, *arrays, rank, element_type, swizzle = _TENSOR_MAP_STRUCT.unpack_from(data)
    strides, shape, box = tuple(arrays[:4]), tuple(arrays[4:9]), tuple(arrays[9:])
    return TensorMap(base, shape[:rank], strides[: rank - 1], box[:rank], element_type, swizzle)


class _LaunchRecorder:
    """Decodes launches. The driver receives no parameter sizes, so they are read from the kernel's PTX."""

    def __init__(self) -> None:
        self._kernels: dict[int, tuple[str, Path]] = {}  # The name and the PTX file, by CUfunction handle.

    def attach(self, libcuda: ctypes.CDLL) -> None:
        """Connect to the null driver `libcuda`, and start tracking the kernels that Triton loads."""
        import triton

        def register_kernel(_module: object, function: int, name: str, files: dict[str, str], _hash: str) -> None:
            ptx_path = next(path for path in files.values() if path.endswith(".ptx"))
            self._kernels[function] = name, Path(ptx_path)

        self._callback_pointer = ctypes.c_void_p.in_dll(libcuda, "on_launch")
        triton.knobs.runtime.kernel_load_end_hook.add(register_kernel)

    def _decode_launch(self, function: int, dimensions: Sequence[int], addresses: Sequence[int]) -> DriverLaunch:
        name, ptx_path = self._kernels[function]
        signature = ptx_path.read_text().partition(f".entry {name}(")[2].partition(")")[0]
        parameter_bytes = [
            _TENSOR_MAP_BYTES if is_tensor_map else (int(bits) + 7) // 8
            for bits, is_tensor_map in _PTX_PARAMETER.findall(signature)
        ]
        parameters = [_read_parameter(addresses[index], size) for index, size in enumerate(parameter_bytes)]
        *grid, num_threads, shared_bytes = dimensions[:5]
        return DriverLaunch(name, tuple(grid), num_threads, shared_bytes, parameters)

    @contextlib.contextmanager
    def record_launches(self) -> Iterator[list[DriverLaunch]]:
        """Yield a list to which each launch that reaches the null driver inside the block is appended."""
        launches: list[DriverLaunch] = []
        callback = _LaunchCallback(lambda *arguments: launches.append(self._decode_launch(*arguments)))
        self._callback_pointer.value = ctypes.cast(callback, ctypes.c_void_p).value
        try:
            yield launches
        finally:
            self._callback_pointer.value = None


recorder = _LaunchRecorder()
