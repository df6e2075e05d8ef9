"""Math, fp8 and PTX intrinsics, each with a fallback where the interpreter or an older GPU lacks the instruction."""

import math

import triton
import triton.language as tl
from triton.language.extra import libdevice
from triton.language.extra.cuda import gdc_launch_dependents, gdc_wait

from flashpos_kernels.runtime.triton_private import INTERPRETED

LOG2_E = tl.constexpr(math.log2(math.e))
LN_2 = tl.constexpr(math.log(2))
_IS_COMPILED = tl.constexpr(not INTERPRETED)


@triton.jit
def compute_cos_sin(angle: tl.tensor) -> tuple[tl.tensor, tl.tensor]:
    """Return cos and sin of `angle`, which must be in [−π, π], where the GPU's fast approximations are accurate."""
    if _IS_COMPILED:
        return libdevice.fast_cosf(angle), libdevice.fast_sinf(angle)
    else:
        return tl.cos(angle), tl.sin(angle)


@triton.jit
def tanh(x: tl.tensor, PRECISE: tl.constexpr) -> tl.tensor:
    """Return tanh(x), with a relative error of 1e-6 if PRECISE, and otherwise of 2^-11 (as fp16) in one instruction."""
    if _IS_COMPILED and not PRECISE:
        return tl.inline_asm_elementwise("tanh.approx.f32 $0, $1;", "=f,f", [x], tl.float32, is_pure=True, pack=1)
    else:
        # The exponential form cancels near 0, so |x| < 0.3 uses the Taylor series.
        square = x * x
        series = 1 + square * (-1 / 3 + square * (2 / 15 + square * (-17 / 315 + square * (62 / 2835))))
        return tl.where(square < 0.09, x * series, 1 - 2 / (tl.exp2(x * (2 * LOG2_E)) + 1))


@triton.jit
def make_warp_uniform(x: tl.tensor) -> tl.tensor:
    """Return the int32 scalar `x` through a warp shuffle, which proves to ptxas that it is warp-uniform.

    A loop bounded by the result of a reduction otherwise keeps its pointers out of the uniform registers, and spills.
    """
    if _IS_COMPILED:
        return tl.inline_asm_elementwise("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", "=r,r", [x], tl.int32, False, 1)
    else:
        return x


@triton.jit
def floor_power_of_two(x: tl.tensor) -> tl.tensor:
    """Round a positive fp32 scalar down to a power of two, by clearing its mantissa."""
    return (tl.cast(x, tl.float32).to(tl.int32, bitcast=True) & 0x7F800000).to(tl.float32, bitcast=True)


@triton.jit
def launch_dependent_grids() -> None:
    """Let the next kernel start, if it is launched with `launch_pdl` (programmatic dependent launch, from sm_90).

    That kernel must call `wait_for_prior_grid` before it reads this kernel's output.
    """
    if _IS_COMPILED:
        gdc_launch_dependents()


@triton.jit
def wait_for_prior_grid() -> None:
    """Block until the previous kernel has finished and its writes are visible. See `launch_dependent_grids`."""
    if _IS_COMPILED:
        gdc_wait()


@triton.jit
def nan_to_inf(x: tl.tensor) -> tl.tensor:
    """Replace NaN by +inf. Upper bounds need this before a reduction, since `tl.max` drops NaN."""
    return tl.where(x < float("inf"), x, float("inf"))


@triton.jit
def encode_e4m3(x: tl.tensor) -> tl.tensor:
    """Convert fp32 to the bits of fp8 e4m3, rounding to nearest even and saturating at ±448. Infinity becomes NaN.

    This uses integer arithmetic, since the interpreter's cast rounds differently and sm_80 has no such instruction.
    """
    magnitude = tl.minimum(tl.abs(x), 448.0)
    bits = magnitude.to(tl.int32, bitcast=True)
    # Change the exponent bias from 127 to 7, and round the mantissa from 23 bits to 3.
    normal = (bits - (120 << 23) + 0x7FFFF + ((bits >> 20) & 1)) >> 20
    # At 2^14, one fp32 ulp equals the spacing of e4m3's subnormals.
    subnormal = (magnitude + 16384.0).to(tl.int32, bitcast=True) & 0xF
    code = tl.where(tl.abs(x) < float("inf"), tl.where(magnitude < 0.015625, subnormal, normal), 0x7F)
    sign = (x.to(tl.int32, bitcast=True) >> 24) & 0x80
    return (code | sign).to(tl.uint8)


@triton.jit
def decode_e4m3(code: tl.tensor, NATIVE: tl.constexpr) -> tl.tensor:
    """Convert the bits of fp8 e4m3 to fp16, exactly. NATIVE selects the GPU's conversion instruction."""
    if NATIVE:
        x = code.to(tl.float8e4nv, bitcast=True).to(tl.float16)
        # The interpreter decodes the NaN bit pattern as 480.
        return x if _IS_COMPILED else tl.where((code & 0x7F) == 0x7F, float("nan"), x).to(tl.float16)
    else:
        magnitude = (code & 0x7F).to(tl.uint16)
        magnitude_bits = tl.where(magnitude == 0x7F, 0x7E00, magnitude << 7)
        sign_bit = (code & 0x80).to(tl.uint16) << 8
        # The factor 2^8 corrects the exponent bias, which is 7 in e4m3 and 15 in fp16.
        return (magnitude_bits | sign_bit).to(tl.uint16).to(tl.float16, bitcast=True) * 256
