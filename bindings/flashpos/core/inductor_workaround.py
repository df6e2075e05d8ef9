"""A workaround for out-of-bounds writes by Inductor before torch 2.14.

When an op mutates a graph input or a view of one, Inductor applies that input's storage offset twice, and so reads and
writes out of bounds. Such a tensor is mutated through a copy.
"""

import torch
from torch import Tensor

from flashpos.core.torch_private import aliases_offset_input

_HAS_OFFSET_BUG = torch.__version__ < "2.14"  # A TorchVersion, which compares as a version.

# Traced Python cannot inspect the graph's inputs, but a fake implementation can. `displacement` returns a tensor of
# length 1 if x aliases an input with a nonzero storage offset, and of length 0 otherwise.
_LIBRARY = torch.library.Library("flashpos", "FRAGMENT")
_LIBRARY.define("displacement(Tensor x) -> Tensor")
_LIBRARY.impl("displacement", lambda x: x.new_empty(0), "CompositeExplicitAutograd")
torch.library.register_fake("flashpos::displacement", lambda x: x.new_empty(int(aliases_offset_input(x))), lib=_LIBRARY)
# Inductor would eliminate a plain clone.
_LIBRARY.define("opaque_copy(Tensor x) -> Tensor")
_LIBRARY.impl("opaque_copy", lambda x: x.new_empty(x.shape).copy_(x), "CompositeExplicitAutograd")
torch.library.register_fake("flashpos::opaque_copy", lambda x: x.new_empty(x.shape), lib=_LIBRARY)


def copy_if_offset_input(x: Tensor) -> Tensor:
    """Return `x`, or a copy if Inductor would mutate it incorrectly. The caller must copy a copy back to `x`."""
    is_affected = _HAS_OFFSET_BUG and torch.compiler.is_dynamo_compiling()
    if is_affected and torch.ops.flashpos.displacement(x.detach()).shape[0]:
        return torch.ops.flashpos.opaque_copy(x.detach())
    return x
