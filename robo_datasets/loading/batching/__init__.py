"""Shuffles, caches and stacks windows."""
