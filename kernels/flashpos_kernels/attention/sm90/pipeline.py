"""Shared memory of the sm90 kernel: the Q, K and V pipelines with their mbarriers, and the work tile double buffer."""

from typing import NamedTuple, TypeAlias

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from flashpos_kernels.attention.sm90.work_tile import WORK_TILE_WORDS, WorkTile

# Gluon evaluates annotations, and rejects the alias that a `type` statement creates.
SharedMemory: TypeAlias = gl.shared_memory_descriptor  # noqa: UP040
TmaDescriptor: TypeAlias = tma.tensor_descriptor  # noqa: UP040

NUM_CONSUMER_WARPGROUPS = gl.constexpr(2)
WARPGROUP_ROWS = gl.constexpr(64)
WORD_LAYOUT = gl.constexpr(gl.SwizzledSharedLayout(1, 1, 1, [0]))

# The producer passes a tile tag with each K stage: the index of the tile's first key, with the tile kind in its two
# low bits. Unmasked tiles lie entirely left or right of the diagonal. MASKED_ZERO_V also needs masked V rows zeroed.
UNMASKED_LEFT, UNMASKED_RIGHT, MASKED, MASKED_ZERO_V = (gl.constexpr(tile_kind) for tile_kind in range(4))
TILE_KIND_BITS = gl.constexpr(0b11)

# These Gluon functions were renamed between Triton releases.
_HAS_PUBLIC_REINTERPRET = gl.constexpr(hasattr(gl.shared_memory_descriptor, "reinterpret"))
sync_threads = getattr(gl, "barrier", None) or gl.thread_barrier


class Pipeline(NamedTuple):
    """A circular buffer of stages. The producer waits on a stage's `empty` mbarrier, and the consumers on `full`.

    The pipeline state is one counter, `iteration`: stage = iteration % stages, phase = iteration // stages % 2.
    """

    buffers: SharedMemory
    full: SharedMemory
    empty: SharedMemory


class SharedStorage(NamedTuple):
    """All shared memory of one program."""

    q: Pipeline  # One stage, with one buffer per consumer warpgroup.
    k: Pipeline
    v: Pipeline
    work_tiles: SharedMemory  # Two work tiles, published through the Q pipeline's mbarriers.
    tile_tags: SharedMemory  # One per K stage, published through that stage's mbarriers.
    v_zeroed: SharedMemory  # The mbarrier on which each warpgroup arrives after zeroing its half of a V tile.


@gluon.constexpr_function
def get_field_index(name: str) -> int:
    """Return the word offset of the `WorkTile` field `name`."""
    return list(WorkTile._fields).index(name)


@gluon.jit
def reinterpret_memory(memory: SharedMemory, SHAPE: gl.constexpr, LAYOUT: gl.constexpr) -> SharedMemory:
    """Return a view of `memory` with another shape and layout."""
    if _HAS_PUBLIC_REINTERPRET:
        return memory.reinterpret(memory.dtype, SHAPE, LAYOUT)
    else:
        return memory._reinterpret(memory.dtype, SHAPE, LAYOUT)


@gluon.jit
def store_word(words: SharedMemory, index: gl.tensor, word: gl.tensor) -> None:
    """Store the int32 scalar `word` to `words[index]`."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    words.index(index).store(gl.full([1], word, gl.int32, LAYOUT))


@gluon.jit
def load_word(words: SharedMemory, index: gl.tensor) -> gl.tensor:
    """Load `words[index]` as a warp-uniform int32 scalar."""
    LAYOUT: gl.constexpr = gl.BlockedLayout([1], [32], [gl.num_warps()], [0])
    word = gl.max(words.index(index).load(LAYOUT), 0)
    # Broadcasting from lane 0 proves to ptxas that the value is warp-uniform.
    return gl.inline_asm_elementwise("shfl.sync.idx.b32 $0, $1, 0, 31, -1;", "=r,r", [word], gl.int32, True, 1)


@gluon.jit
def get_work_tile(shared: SharedStorage, work_iteration: gl.tensor) -> gl.tuple:
    """Return a handle (buffer, word offset) to this program's work tile number `work_iteration`, for `load_field`.

    Two buffers suffice: the producer writes the next work tile only after both consumers have started this one.
    """
    return shared.work_tiles, (work_iteration & 1) * WORK_TILE_WORDS


@gluon.jit
def load_field(work_tile: gl.tuple, FIELD: gl.constexpr) -> gl.tensor:
    """Load the int32 `WorkTile` field named FIELD from shared memory."""
    return load_word(work_tile[0], work_tile[1] + get_field_index(FIELD))


@gluon.jit
def load_float_field(work_tile: gl.tuple, FIELD: gl.constexpr) -> gl.tensor:
    """Load the fp32 `WorkTile` field named FIELD from shared memory."""
    return load_field(work_tile, FIELD).to(gl.float32, bitcast=True)


@gluon.jit
def get_stage_index(pipeline: Pipeline, iteration: gl.tensor) -> gl.tensor:
    """Return the index of the stage that `iteration` uses."""
    NUM_STAGES: gl.constexpr = pipeline.full.shape[0]
    return (iteration % NUM_STAGES).to(gl.int32)


@gluon.jit
def producer_acquire(pipeline: Pipeline, iteration: gl.tensor) -> None:
    """Wait until both consumers have released the stage. The phase is inverted because every stage starts empty."""
    NUM_STAGES: gl.constexpr = pipeline.full.shape[0]
    empty_barrier = pipeline.empty.index(get_stage_index(pipeline, iteration))
    phase = (iteration // NUM_STAGES) & 1
    mbarrier.wait(empty_barrier, phase ^ 1)


@gluon.jit
def consumer_wait(pipeline: Pipeline, iteration: gl.tensor) -> SharedMemory:
    """Wait until the stage is full, and return its [tokens, channels] tile."""
    NUM_STAGES: gl.constexpr = pipeline.full.shape[0]
    full_barrier = pipeline.full.index(get_stage_index(pipeline, iteration))
    phase = (iteration // NUM_STAGES) & 1
    mbarrier.wait(full_barrier, phase)
    tile = pipeline.buffers.index(get_stage_index(pipeline, iteration))
    return tile.reshape([pipeline.buffers.shape[3], pipeline.buffers.shape[4]])


@gluon.jit
def consumer_release(pipeline: Pipeline, iteration: gl.tensor) -> None:
    """Signal that this warpgroup has finished reading the stage."""
    mbarrier.arrive(pipeline.empty.index(get_stage_index(pipeline, iteration)))


@gluon.jit
def allocate_barriers(NUM_BARRIERS: gl.constexpr, ARRIVAL_COUNT: gl.constexpr) -> SharedMemory:
    """Allocate and initialize mbarriers that each complete a phase after ARRIVAL_COUNT arrivals."""
    barriers = gl.allocate_shared_memory(gl.int64, [NUM_BARRIERS, 1], mbarrier.MBarrierLayout())
    for index in gl.static_range(NUM_BARRIERS):
        mbarrier.init(barriers.index(index), ARRIVAL_COUNT)
    return barriers


@gluon.jit
def allocate_pipeline(
    descriptor: TmaDescriptor,
    NUM_STAGES: gl.constexpr,
    NUM_BUFFERS: gl.constexpr,
    NUM_TOKENS: gl.constexpr,
    DIM: gl.constexpr,
) -> Pipeline:
    """Allocate a pipeline of [NUM_TOKENS, DIM] buffers for the producer warp and both consumer warpgroups."""
    buffers = gl.allocate_shared_memory(descriptor.dtype, [NUM_BUFFERS, 1, 1, NUM_TOKENS, DIM], descriptor.layout)
    full = allocate_barriers(NUM_STAGES, 1)
    empty = allocate_barriers(NUM_STAGES, NUM_CONSUMER_WARPGROUPS)
    return Pipeline(buffers, full, empty)
