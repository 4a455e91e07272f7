"""See `png`."""

from robo_datasets.store.codecs.png import encode_run  # noqa: F401
