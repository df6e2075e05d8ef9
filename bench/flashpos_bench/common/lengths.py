"""Validation of the sequence lengths and head sizes that commands accept."""

# Plots and the search for a RoPE base allocate thousands of distances per channel.
_MAX_HEAD_DIM = 2048


def validate_length(name: str, length: int) -> None:
    """Raise ValueError unless 1 <= length < 2^62."""
    if length < 1:
        raise ValueError(f"{name} must be at least 1, got {length:,}")
    if length >= 2**62:
        raise ValueError(f"{name} must be under 2^62, got {length:,}")


def validate_target_length(trained_length: int, target_length: int) -> None:
    """Raise ValueError unless 1 <= trained_length <= target_length < 2^62."""
    validate_length("the trained length", trained_length)
    if target_length < trained_length:
        raise ValueError(
            f"the target length must be at least the trained length ({trained_length:,}), got {target_length:,}"
        )
    validate_length("the target length", target_length)


def validate_head_dim_limit(head_dim: int, max_head_dim: int = _MAX_HEAD_DIM) -> None:
    if head_dim > max_head_dim:
        raise ValueError(f"the head size must be at most {max_head_dim:,}, got {head_dim:,}")
