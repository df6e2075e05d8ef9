"""The backend for CPU tensors."""
