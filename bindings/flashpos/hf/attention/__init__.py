"""The "fused_position" attention implementation, its masks and packed sequences."""
