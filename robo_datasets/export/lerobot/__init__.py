"""Exports a dataset as a LeRobot folder, in format 3.0 or 2.1."""
