"""The warp-specialized forward kernel for Hopper (sm_90), in the style of FlashAttention 3.

`tile_scheduler` writes the list of work tiles in a Triton launch, and the Gluon kernel in `forward` processes it.
"""
