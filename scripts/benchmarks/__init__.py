"""The measurements behind scripts/benchmark.py, a module for each topic."""
