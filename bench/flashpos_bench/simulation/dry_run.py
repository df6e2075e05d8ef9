"""Dry runs: compile and launch Triton kernels without a GPU, into a null CUDA driver.

After `use_null_driver`, each launch on CPU tensors is compiled for the chosen GPU and passes through Triton's real CUDA
launcher into a driver that executes nothing, so outputs are uninitialized. A dry run fails where a real launch would:
on a compile error, too much shared memory, an argument that the launcher cannot pass, too large a grid, or an invalid
tensor map. Timing a launch gives its host time, without the driver's. A tensor on the wrong device is not detected.
"""

import atexit
import ctypes
import os
import shutil
import subprocess
import tempfile
import warnings
from pathlib import Path

from flashpos_bench.simulation.launch_recorder import recorder

# The shared memory limit of one program, by compute capability.
SHARED_KIB = {80: 163, 86: 99, 89: 99, 90: 227, 100: 227, 120: 99}


def validate_arch(arch: int) -> None:
    if arch not in SHARED_KIB:
        raise ValueError(f"the architecture must be one of {', '.join(map(str, SHARED_KIB))}, got {arch}")


def _build_null_driver(include_directory: str) -> Path:
    """Compile null_cuda.c in a temporary directory, and return the path of the library."""
    directory = tempfile.mkdtemp(prefix="flashpos-")
    atexit.register(shutil.rmtree, directory, ignore_errors=True)
    library, source = Path(directory, "libcuda.so.1"), Path(__file__).with_name("null_cuda.c")
    flags = ["-shared", "-fPIC", "-Wl,-soname,libcuda.so.1", f"-I{include_directory}"]
    subprocess.run([os.environ.get("CC", "cc"), *flags, source, "-o", library], check=True)
    return library


def use_null_driver(arch: int) -> None:
    """Make this process compile for compute capability `arch`, send CPU tensors to the kernels, and execute nothing.

    Call it once, before any launch. It needs a C compiler, as Triton does.
    """
    validate_arch(arch)
    import triton
    from triton.backends.nvidia import driver as nvidia_driver

    if triton.knobs.runtime.interpret:
        raise ValueError("a dry run compiles its kernels, so TRITON_INTERPRET must be unset")
    library = _build_null_driver(nvidia_driver.include_dirs[0])
    os.environ.update(TRITON_LIBCUDA_PATH=str(library.parent), FLASHPOS_BACKEND="triton")
    libcuda = ctypes.CDLL(str(library), mode=ctypes.RTLD_GLOBAL)
    # Imported after the null driver is loaded, so that PyTorch cannot load a real one first. It then finds no GPU.
    import torch

    warnings.filterwarnings("ignore", "CUDA initialization")
    ctypes.c_int.in_dll(libcuda, "max_shared_bytes").value = SHARED_KIB[arch] * 1024
    recorder.attach(libcuda)

    driver = nvidia_driver.CudaDriver()
    driver.get_device_capability = lambda device: divmod(arch, 10)
    driver.get_current_device = lambda: 0
    driver.get_current_stream = lambda device: 0
    driver.get_active_torch_device = lambda: torch.device("cpu")
    triton.runtime.driver.set_active(driver)
