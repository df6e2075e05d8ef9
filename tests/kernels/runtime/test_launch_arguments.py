"""Dry runs that compare what a plan's direct launch passes to the driver with Triton's own `kernel[grid](...)`."""

import contextlib
import functools
from dataclasses import replace
from typing import NamedTuple
from unittest.mock import patch

import pytest
import torch
import triton
import triton.language as tl
from triton.experimental.gluon.language import NVMMASharedLayout
from triton.experimental.gluon.nvidia.hopper import TensorDescriptor as GluonDescriptor
from triton.tools.tensor_descriptor import TensorDescriptor

import flashpos as fp
from flashpos_bench.simulation.launch_recorder import recorder
from flashpos_kernels.runtime import codegen, launch
from flashpos_kernels.runtime.plan import Buffer, DescriptorSpec, Plan, PositionOffset
from flashpos_kernels.runtime.symbolic_int import UnspecializedInt
from flashpos_kernels.runtime.tile_table import TileConfig, override_tile_configs
from flashpos_kernels.runtime.triton_private import ConstexprTuple

pytestmark = pytest.mark.dry_run
ROPE, SMALL_TILES = fp.Rope(16, pairing="half"), TileConfig(32, 16, 4, 1)


def get_arguments_by_path(compiled, driver_launch):
    """Return each argument by its index path in the kernel's nested tuples, whether it was passed or compiled in."""
    arguments = {path: str(value) for path, value in compiled.src.constants.items()}
    parameters = iter(driver_launch.parameters)

    def read_argument(path, type_name):
        if isinstance(type_name, tuple):
            for index, item_type in enumerate(type_name):
                read_argument((*path, index), item_type)
        elif type_name.startswith("tensordesc"):
            tensor_map = next(parameters)
            shape_and_strides = [next(parameters) for _ in range(2 * len(tensor_map.shape))]
            arguments[path] = type_name, tensor_map, shape_and_strides
        elif type_name.startswith(("*", "f")):
            arguments[path] = type_name, next(parameters)
        elif type_name != "constexpr":
            # An integer may be a constant in one kernel and a parameter in the other, so only its value is compared.
            arguments[path] = str(next(parameters))

    for index, type_name in enumerate(compiled.src.signature.values()):
        read_argument((index,), type_name)
    assert not any(parameters), "the launch passed more parameters than the kernel's signature has"
    return arguments


def launch_through_triton(launcher, tensor_groups, settings, frequency_table, offset, allocations, launch_options):
    """Plan the call again on plain integers, and launch through Triton's dispatch on the same memory.

    Yield the compiled kernel and the driver launch of each.
    """
    tensors_by_name = {}

    def make_buffer(name, x):
        tensors_by_name[name] = x
        return None if x is None else Buffer(name, tuple(x.shape), x.stride(), x.dtype, x.data_ptr() % 16)

    plan = Plan(launch.get_current_target(), make_buffer("frequency_table", frequency_table))
    buffer_groups = (group._make(map(make_buffer, group._fields, group)) for group in tensor_groups)
    results = launcher(plan, *buffer_groups, *settings)
    expected_layouts = {x.name: (x.shape, x.strides, x.dtype) for x in results if x}
    if plan.scratch_bytes:
        expected_layouts["scratch"] = (int(plan.scratch_bytes),), (1,), torch.uint8
    actual_layouts = [(x.shape, x.stride(), x.dtype) for x in allocations]
    assert actual_layouts == list(expected_layouts.values()), "an allocation differs"
    tensors_by_name.update(zip(expected_layouts, allocations, strict=True))

    def materialize(x):
        if isinstance(x, DescriptorSpec):
            base = materialize(x.buffer)
            layout = ([int(size) for size in sizes] for sizes in (x.shape, x.strides, x.block_shape))
            if x.for_gluon:
                return GluonDescriptor(base, *layout, NVMMASharedLayout(128, 16, rank=4))
            return TensorDescriptor(base, *layout)
        if isinstance(x, Buffer):
            tensor, start = tensors_by_name[x.name].detach(), x.scratch_offset
            return (tensor if start is None else tensor[start : start + x.nbytes]).view(x.dtype)
        if isinstance(x, tuple):
            return type(x)(*map(materialize, x))
        if isinstance(x, PositionOffset):
            return offset
        return int(x) if isinstance(x, UnspecializedInt) else x

    for planned, options in zip(plan.launches, launch_options, strict=True):
        arguments = [
            ConstexprTuple(x) if parameter.is_constexpr and isinstance(x, tuple) else x
            for parameter, x in zip(planned.kernel.params, map(materialize, planned.arguments), strict=True)
        ]
        with recorder.record_launches() as driver_launches:
            compiled = planned.kernel[(int(planned.num_programs),)](*arguments, **options)
        yield compiled, *driver_launches


def assert_same_launch(compiled, driver_launch, expected_compiled, expected_launch):
    assert driver_launch[:3] == expected_launch[:3], "the grid differs"
    actual_arguments = get_arguments_by_path(compiled, driver_launch)
    assert actual_arguments == get_arguments_by_path(expected_compiled, expected_launch), "an argument differs"
    for path, attributes in compiled.src.attrs.items():
        assert not attributes or attributes == expected_compiled.src.attrs.get(path), "a specialization does not hold"


@contextlib.contextmanager
def compare_with_triton():
    """Assert that each call inside the block matches Triton's launches. Yield the names of the compared kernels."""
    bind, kernel_names = launch.Planner.bind, []

    def bind_with_comparison(planner, tensor_groups, settings, frequency_table=None):
        run = bind(planner, tensor_groups, settings, frequency_table)
        return functools.partial(run_and_compare, run, planner._launcher, settings, frequency_table)

    def run_and_compare(run, launcher, settings, frequency_table, tensor_groups, offset):
        allocations = []

        def record_allocation(*arguments, **options):
            allocations.append(torch.empty_strided(*arguments, **options))
            return allocations[-1]

        with patch.object(codegen, "_allocate", record_allocation), recorder.record_launches() as direct_launches:
            results = run(tensor_groups, offset)

        # An observed call takes the path with hooks, and reports its compiled kernels. It reuses the same memory.
        reused_allocations = iter(allocations)
        with (
            patch.object(codegen, "_allocate", lambda *_, **__: next(reused_allocations)),
            recorder.record_launches() as hooked_launches,
            codegen.record_launches() as planned_launches,
        ):
            run(tensor_groups, offset)
        assert direct_launches == hooked_launches, "the launch with hooks differs from the direct launch"

        options = [planned.options for planned in planned_launches]
        references = launch_through_triton(
            launcher, tensor_groups, settings, frequency_table, offset, allocations, options
        )
        for planned, direct_launch, reference in zip(planned_launches, direct_launches, references, strict=True):
            assert_same_launch(planned.compiled, direct_launch, *reference)
            kernel_names.append(direct_launch.name)
        return results

    launch.clear_plan_cache()
    try:
        with patch.object(launch.Planner, "bind", bind_with_comparison):
            yield kernel_names
    finally:
        launch.clear_plan_cache()


@triton.jit
def copy_kernel(source, destination, padding):
    tl.store(padding, 0)
    destination.store([tl.program_id(0) * 16, 0], source.load([tl.program_id(0) * 16, 0]))


class CopyTensors(NamedTuple):
    x: object


def plan_copies(plan, tensors):
    """Copy `x` through a scratch buffer that has a nonzero offset in the scratch allocation."""
    x = tensors.x
    padding = plan.allocate_scratch((5,), torch.int32)
    intermediate = plan.allocate_scratch(x.shape, x.dtype)
    out = plan.allocate_output(x.shape, x.dtype)
    for buffers in ((x, intermediate), (intermediate, out)):
        descriptors = (DescriptorSpec(buffer, list(buffer.shape), list(buffer.strides), [16, 16]) for buffer in buffers)
        plan.launch(copy_kernel, x.shape[0] // 16, *descriptors, padding)
    return (out,)


def make_empty(*shape, storage_offset=0):
    return torch.empty(storage_offset + torch.Size(shape).numel(), dtype=torch.bfloat16)[storage_offset:].view(shape)


def run_rope():
    """Make a first call, then ones with new addresses, a new length, and aligned and misaligned storage offsets."""
    for seqlen, storage_offset in ((37, 0), (37, 0), (45, 0), (37, 8), (37, 1)):
        q, k = make_empty(2, seqlen, 2, 16, storage_offset=storage_offset), make_empty(2, seqlen, 1, 16)
        fp.apply_rope_(q, k, ROPE, 2**40 + seqlen)
    # Strides that are not multiples of 16, after ones that were.
    fp.apply_rope_(make_empty(2, 37, 2, 24)[..., :16], make_empty(2, 37, 1, 16), ROPE, 2**40)


@launch.disable_kernels("engine")
def run_attention():
    cache, slopes = fp.KVCache(2, 1100, 1, 16, dtype=torch.bfloat16), fp.alibi_slopes(2)
    for seqlen, storage_offset in ((1101, 0), (1101, 0), (1109, 0), (1101, 8)):
        fused_qkv = make_empty(1, seqlen, 4, 16, storage_offset=storage_offset).requires_grad_()
        out = fp.attention(*fused_qkv.split([2, 1, 1], 2), causal=True, alibi_slopes=slopes)
        out.backward(out.detach())
        decode_qkv = make_empty(2, 1, 4, 16, storage_offset=storage_offset)
        fp.cached_attention(*decode_qkv.split([2, 1, 1], 2), cache, rope=ROPE, alibi_slopes=slopes)


def run_sm90_attention():
    """Run the sm90 kernel, which reads the rotated K from scratch through a TMA descriptor."""
    for seqlen, storage_offset in ((37, 0), (37, 0), (45, 8)):
        fused_qkv = make_empty(2, seqlen, 4, 64, storage_offset=storage_offset)
        fp.attention(*fused_qkv.split([2, 1, 1], 2), rope=fp.Rope(64, pairing="half"), positions=2**40)


def run_copies():
    for row_count in (48, 48, 80):
        tensor_groups = (CopyTensors(make_empty(row_count, 16, storage_offset=8)),)
        run = launch.Planner(plan_copies, tensor_groups).bind(tensor_groups, ())
        run(tensor_groups, 0)


@pytest.mark.parametrize(
    ("run_calls", "expected_kernels"),
    [
        (run_rope, "rope"),
        (run_sm90_attention, "work_tiles sm90_forward"),
        (run_copies, "copy"),
        (run_attention, "key_norms forward query_gradient key_gradient fused_decode_key_range fused_decode"),
    ],
)
def test_direct_launch_matches_triton_dispatch(run_calls, expected_kernels):
    with (
        override_tile_configs(forward=SMALL_TILES, query_gradient=SMALL_TILES, key_gradient=SMALL_TILES),
        compare_with_triton() as kernel_names,
    ):
        run_calls()
    assert set(kernel_names) == {f"{name}_kernel" for name in expected_kernels.split()}


@pytest.mark.parametrize(
    ("method_name", "message"),
    [
        ("emit_buffer", "an argument differs"),
        ("emit_descriptor", "an argument differs"),
        ("emit_num_programs", "the grid differs"),
    ],
)
def test_comparison_detects_injected_codegen_fault(method_name, message):
    original = getattr(codegen._CodeGenerator, method_name)
    faulty_methods = {
        "emit_buffer": lambda self, buffer: original(self, replace(buffer, scratch_offset=None)),
        "emit_descriptor": lambda self, spec: original(
            self, replace(spec, buffer=replace(spec.buffer, name="in_x", scratch_offset=None))
        ),
        "emit_num_programs": lambda self, _launch: "1",
    }
    with (
        patch.object(codegen._CodeGenerator, method_name, faulty_methods[method_name]),
        compare_with_triton(),
        pytest.raises(AssertionError, match=message),
    ):
        run_copies()
