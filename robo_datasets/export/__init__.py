"""Previews, and the formats of other tools."""
