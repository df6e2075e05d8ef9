"""`flashpos tune`: autotunes the tile configurations of the Triton kernels."""
