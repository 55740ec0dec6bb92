"""Numba kernels that operate on NumPy arrays."""
