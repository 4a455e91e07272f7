"""Six Open X-Embodiment datasets."""
