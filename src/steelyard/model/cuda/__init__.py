"""Kernels for CUDA. Each is held against the plain path on first use, and gives way to it with one notice."""
