"""Open X-Embodiment: its datasets in one layout, and their published mixtures."""
