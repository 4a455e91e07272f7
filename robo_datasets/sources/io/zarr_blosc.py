"""The name under which the build benchmark imports the Blosc path."""

from robo_datasets.sources.io.zarr_codecs import decode_blosc as decode  # noqa: F401
