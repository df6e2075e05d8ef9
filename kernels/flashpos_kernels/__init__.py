"""Triton kernels, their launchers and the tile table. Argument validation is in `flashpos`, not here."""
