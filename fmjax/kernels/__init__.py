"""Fused CPU loops, built with numba's LLVM binding.

The skeletons only move and prefetch rows. Their arithmetic is traced from the JAX functions that
they are given, so nothing here knows a model, a loss or an optimiser by name.
"""
