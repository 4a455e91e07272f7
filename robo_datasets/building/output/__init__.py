"""Keeps unfinished work, and publishes it."""
