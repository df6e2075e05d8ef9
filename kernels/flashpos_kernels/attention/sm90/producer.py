"""The producer warp of the sm90 kernel: it fetches work tiles and loads their Q, K and V tiles by TMA."""

from triton.experimental import gluon
from triton.experimental.gluon import language as gl
from triton.experimental.gluon.language.nvidia.hopper import mbarrier, tma

from flashpos_kernels.attention.sm90.config import SWIZZLE_WIDTH, StridedTable
from flashpos_kernels.attention.sm90.pipeline import (
    MASKED,
    MASKED_ZERO_V,
    NUM_CONSUMER_WARPGROUPS,
    TILE_KIND_BITS,
    UNMASKED_LEFT,
    UNMASKED_RIGHT,
    WARPGROUP_ROWS,
    WORD_LAYOUT,
    Pipeline,
    SharedStorage,
    TmaDescriptor,
    get_field_index,
    get_stage_index,
    get_work_tile,
    load_field,
    producer_acquire,
    reinterpret_memory,
    store_word,
    sync_threads,
)
from flashpos_kernels.attention.sm90.work_tile import BLOCK_M, WORK_TILE_WORDS

_SWIZZLE_WIDTH = gl.constexpr(SWIZZLE_WIDTH)
_BYTES_PER_ELEMENT = gl.constexpr(2)
# Renamed between Triton releases.
_tma_load = getattr(tma, "async_load", None) or tma.async_copy_global_to_shared


@gluon.jit
def _copy_kv_tile(
    descriptor: TmaDescriptor,
    pipeline: Pipeline,
    kv_iteration: gl.tensor,
    kv_start: gl.tensor,
    kv_location: gl.tuple,
    block_table: StridedTable,
    CONFIG: gl.constexpr,
) -> None:
    """Start the TMA copies of the K or V tile whose first key is `kv_start` into an acquired stage.

    TMA fills out-of-bounds elements with zeros, so an invalid page index accesses no memory.
    """
    batch_index, kv_head, offset_k, kv_end = kv_location
    full_barrier = pipeline.full.index(get_stage_index(pipeline, kv_iteration))
    tile = pipeline.buffers.index(get_stage_index(pipeline, kv_iteration))
    DIM: gl.constexpr = tile.shape[3]
    mbarrier.expect(full_barrier, CONFIG.block_n * DIM * _BYTES_PER_ELEMENT)
    if block_table.base is None:
        _tma_load(descriptor, [batch_index, kv_head, offset_k + kv_start, 0], full_barrier, tile)
    else:
        # The tile is cut into chunks of keys that lie within one page. Each copy is one swizzle atom of one chunk.
        KEYS_PER_CHUNK: gl.constexpr = descriptor.block_shape[2]
        NUM_CHUNKS: gl.constexpr = CONFIG.block_n // KEYS_PER_CHUNK
        NUM_ATOMS: gl.constexpr = DIM // _SWIZZLE_WIDTH
        LAYOUT: gl.constexpr = descriptor.layout
        destinations = reinterpret_memory(tile, [NUM_ATOMS * NUM_CHUNKS, 1, 1, KEYS_PER_CHUNK, _SWIZZLE_WIDTH], LAYOUT)
        table_row = block_table.base + batch_index.to(gl.int64) * block_table.batch_stride
        page_indices = ()
        for chunk in gl.static_range(NUM_CHUNKS):
            key_index = kv_start + chunk * KEYS_PER_CHUNK
            entry_pointer = table_row + key_index // CONFIG.page_size * block_table.stride
            page_indices += (gl.load(entry_pointer, key_index < kv_end, other=-1),)  # type: ignore[assignment]
        for chunk in gl.static_range(NUM_CHUNKS):
            for atom in gl.static_range(NUM_ATOMS):
                slot_in_page = (kv_start + chunk * KEYS_PER_CHUNK) % CONFIG.page_size
                coordinates = [page_indices[chunk], kv_head, slot_in_page, atom * _SWIZZLE_WIDTH]
                _tma_load(descriptor, coordinates, full_barrier, destinations.index(atom * NUM_CHUNKS + chunk))


@gluon.jit
def _compute_tile_tag(work_tile: gl.tuple, step: gl.tensor, CONFIG: gl.constexpr) -> gl.tensor:
    """Return the tag (first key index + tile kind) of the key tile visited at `step`. `WorkTile` gives the order."""
    tile_start = load_field(work_tile, "tile_start")
    split_tile = load_field(work_tile, "split_tile")
    tile_end = load_field(work_tile, "tile_end")
    tile = gl.where(step < split_tile - tile_start, split_tile - 1 - step, tile_start + step)
    tile = gl.where(step < tile_end - tile_start, tile, load_field(work_tile, "sink_tile"))
    kv_start = tile * CONFIG.block_n

    starts_in_range = kv_start >= load_field(work_tile, "kv_start")
    is_in_range = starts_in_range & (kv_start + CONFIG.block_n <= load_field(work_tile, "kv_end"))
    padding_is_zero = load_field(work_tile, "needs_v_zeroing") == 0
    has_no_padding = is_in_range & (load_field(work_tile, "is_dense") != 0)
    tile_kind = gl.where(padding_is_zero | has_no_padding, MASKED, MASKED_ZERO_V)
    is_left = (tile >= load_field(work_tile, "left_start")) & (tile < load_field(work_tile, "diagonal_start"))
    tile_kind = gl.where(is_left, UNMASKED_LEFT, tile_kind)
    is_right = (tile >= load_field(work_tile, "right_start")) & (tile < load_field(work_tile, "right_end"))
    tile_kind = gl.where(is_right, UNMASKED_RIGHT, tile_kind)
    return kv_start + tile_kind


@gluon.jit
def _load_k(
    descriptor: TmaDescriptor,
    shared: SharedStorage,
    kv_iteration: gl.tensor,
    tile_tag: gl.tensor,
    kv_location: gl.tuple,
    block_table: StridedTable,
    CONFIG: gl.constexpr,
) -> None:
    """Acquire a K stage, store its tile tag and start its copy."""
    producer_acquire(shared.k, kv_iteration)
    store_word(shared.tile_tags, get_stage_index(shared.k, kv_iteration), tile_tag)
    sync_threads()
    _copy_kv_tile(descriptor, shared.k, kv_iteration, tile_tag & ~TILE_KIND_BITS, kv_location, block_table, CONFIG)


@gluon.jit
def _load_v(
    descriptor: TmaDescriptor,
    shared: SharedStorage,
    kv_iteration: gl.tensor,
    tile_tag: gl.tensor,
    kv_location: gl.tuple,
    block_table: StridedTable,
    CONFIG: gl.constexpr,
) -> None:
    """Acquire a V stage and start its copy."""
    producer_acquire(shared.v, kv_iteration)
    _copy_kv_tile(descriptor, shared.v, kv_iteration, tile_tag & ~TILE_KIND_BITS, kv_location, block_table, CONFIG)


@gluon.jit
def run_producer(
    q_descriptor: TmaDescriptor,
    k_descriptor: TmaDescriptor,
    v_descriptor: TmaDescriptor,
    shared: SharedStorage,
    work_tiles: gl.tensor,
    num_work_tiles: gl.tensor,
    block_table: StridedTable,
    CONFIG: gl.constexpr,
) -> None:
    """Load work tiles until none is left, with K one key tile ahead of V as the consumers need them.

    Scheduling is dynamic: the first work tile is the program ID, and later ones come from an atomic tile counter.
    """
    word_index = gl.arange(0, WORK_TILE_WORDS, gl.BlockedLayout([1], [32], [1], [0]))
    work_tile_buffers = reinterpret_memory(shared.work_tiles, [2, WORK_TILE_WORDS], WORD_LAYOUT)
    work_index = gl.program_id(0)
    work_iteration = gl.to_tensor(0)
    kv_iteration = gl.to_tensor(0).to(gl.uint32)
    while work_index < num_work_tiles:
        # Copy the work tile to shared memory and load Q. Q's full barrier publishes both.
        words = gl.load(work_tiles + work_index.to(gl.int64) * WORK_TILE_WORDS + word_index)
        producer_acquire(shared.q, work_iteration)
        sync_threads()
        work_tile_buffers.index(work_iteration & 1).store(words)
        sync_threads()
        work_tile = get_work_tile(shared, work_iteration)
        q_full_barrier = shared.q.full.index(0)
        batch_index = load_field(work_tile, "batch_index")
        mbarrier.expect(q_full_barrier, BLOCK_M * CONFIG.padded_head_dim * _BYTES_PER_ELEMENT)
        for warpgroup in gl.static_range(NUM_CONSUMER_WARPGROUPS):
            head = load_field(work_tile, "head")
            first_row = load_field(work_tile, "offset_q") + warpgroup * WARPGROUP_ROWS
            _tma_load(
                q_descriptor, [batch_index, head, first_row, 0], q_full_barrier, shared.q.buffers.index(warpgroup)
            )

        kv_location = (
            load_field(work_tile, "kv_batch_index"),
            load_field(work_tile, "kv_head"),
            load_field(work_tile, "offset_k"),
            load_field(work_tile, "kv_end"),
        )
        tile_tag = _compute_tile_tag(work_tile, 0, CONFIG)
        _load_k(k_descriptor, shared, kv_iteration, tile_tag, kv_location, block_table, CONFIG)
        for step in range(1, load_field(work_tile, "num_tiles")):
            next_tile_tag = _compute_tile_tag(work_tile, step, CONFIG)
            _load_k(k_descriptor, shared, kv_iteration + 1, next_tile_tag, kv_location, block_table, CONFIG)
            _load_v(v_descriptor, shared, kv_iteration, tile_tag, kv_location, block_table, CONFIG)
            tile_tag = next_tile_tag
            kv_iteration += 1
        num_programs = gl.num_programs(0)
        tile_counter = work_tiles + num_work_tiles.to(gl.int64) * WORK_TILE_WORDS  # The word after the last work tile.
        work_index = num_programs + gl.atomic_add(tile_counter, 1, sem="relaxed")
        _load_v(v_descriptor, shared, kv_iteration, tile_tag, kv_location, block_table, CONFIG)
        kv_iteration += 1
        work_iteration += 1

    # Publish a work tile with num_tiles = 0, which makes the consumers exit.
    producer_acquire(shared.q, work_iteration)
    store_word(shared.work_tiles, (work_iteration & 1) * WORK_TILE_WORDS + get_field_index("num_tiles"), 0)
    sync_threads()
    mbarrier.arrive(shared.q.full.index(0))
