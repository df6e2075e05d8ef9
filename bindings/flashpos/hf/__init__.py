"""The Hugging Face transformers integration: read RoPE and ALiBi from a config, and run models on the fused kernels.

transformers is imported on first use.
"""

from typing import TYPE_CHECKING

from flashpos.hf.config.readers import rope_from_config, scale_from_config, slopes_from_config
from flashpos.hf.extra import import_transformers
from flashpos.hf.patching.apply import patch, register, unpatch, why_uncaptured

__all__ = [
    "patch",
    "register",
    "rope_from_config",
    "scale_from_config",
    "slopes_from_config",
    "unpatch",
    "why_uncaptured",
]

if TYPE_CHECKING:
    from flashpos.hf.cache import Cache as Cache
else:

    def __getattr__(name: str) -> type:
        """Import `Cache` on first access, since it subclasses `transformers.DynamicCache`."""
        if name != "Cache":
            raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
        import_transformers()
        from flashpos.hf.cache import Cache

        return Cache
