"""The stored format: records, index and manifest, shared by building and loading."""
