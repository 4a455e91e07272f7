"""Changes episodes on their way from a source to the store."""
