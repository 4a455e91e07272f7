"""One reader per source format. Readers know no dataset by name."""
