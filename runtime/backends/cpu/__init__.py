"""The CPU backend, written as Numba kernels."""
