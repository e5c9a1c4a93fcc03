"""Engines on NVIDIA GPUs. Only `buckets` can be imported where CUDA's bindings are missing."""
