"""Exports a dataset as a LeRobot folder, in format 3.0 or 2.1."""

from robo_datasets.export.lerobot.export import export_lerobot as export_lerobot
