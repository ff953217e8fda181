"""Solvers: pure `(init, step)` pairs over pytrees."""
