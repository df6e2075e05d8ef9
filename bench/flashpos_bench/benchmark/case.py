"""A benchmark case: one shape of one workload, and the names of the implementations that run it."""

from dataclasses import dataclass, replace

from flashpos_bench.results import Row

# Results files store implementation names, so these values must not change.
# The prefix marks an implementation that does less work than the case requires. Its time is a lower bound.
LOWER_BOUND_PREFIX = "bound: "
# flashpos with the sm90 kernel disabled.
TRITON_KERNEL_NAME = "flashpos, portable"
# flashpos on a paged KV cache, and on an fp8 KV cache.
PAGED_CACHE_NAME = "flashpos, pages of 16"
FP8_CACHE_NAME = "flashpos, fp8"

# The workloads that run an nn.Module with weights.
MODULE_WORKLOADS = ("attention_module", "model_prefill", "model_decode", "model_generate", "first_generate")

# Pairs of a kernel name and the fields of its TileConfig. Tuples, not dicts, keep Case hashable.
TileOverrides = tuple[tuple[str, tuple[int, ...]], ...]
# The items of a transformers config.
ModelConfigItems = tuple[tuple[str, str | int], ...]


@dataclass(frozen=True)
class Case:
    """The parameters of one benchmark case."""

    group: str
    workload: str  # A key of workloads.WORKLOADS.
    implementations: tuple[str, ...]
    size: int = 0  # The sequence length. For the "append" workload, the number of sequences.
    batch_size: int = 1
    num_heads: int = 32
    num_kv_heads: int = 32
    head_dim: int = 128
    dtype: str = "bfloat16"
    layout: str = "contiguous"  # Or "transposed", or "fused" for slices of one QKV tensor.
    backward: bool = False
    compiled: bool = False  # Whether the flashpos implementations run under torch.compile.
    qk_std: float = 1.0  # The standard deviation of q and k.
    rope: str | None = None  # "plain", or the name of a scaling.
    alibi: bool = False
    skip_tiles: bool = True
    causal: bool = True
    window: int | None = None  # The left size of the sliding window.
    ragged: str | None = None  # "packed" or "padded", for variable-length sequences.
    prefill_page_size: int | None = None  # If set, attention appends to an empty paged KV cache and reads from it.
    fp8: bool = False  # Whether the KV cache is fp8, with a scale for each token and head.
    model_config: ModelConfigItems = ()
    tile_overrides: TileOverrides = ()  # These replace the tile table's configurations.
    # Additional implementations, by name: flashpos with these overrides on top of tile_overrides.
    tile_variants: tuple[tuple[str, TileOverrides], ...] = ()

    @property
    def label(self) -> str:
        """The name that `--only` matches and `--list` prints."""
        return f"{self.group} @{self.size}"

    def with_implementations(self, *names: str) -> "Case":
        """Return a copy of this case that runs only the named implementations."""
        return replace(self, implementations=names)

    def make_row(self, implementation_name: str, status: str = "ok", note: str = "") -> Row:
        """Create a result row for this case, without measurements."""
        return Row(self.group, self.size, implementation_name, status, note)
