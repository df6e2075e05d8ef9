"""CUDA graph capture and replay of the decode step of generate(). Start at `runner.py`."""
