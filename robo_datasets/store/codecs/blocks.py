"""The codecs' methods as functions of a field."""

from typing import Any

from robo_datasets.store.fields import Field
from robo_datasets.store.wire import byte_strings, tagged  # noqa: F401


def encode(field: Field, values: Any) -> Any:
    return field.codec.encode(values)


def decode(field: Field, data: Any) -> Any:
    return field.codec.decode(data)


def locate(field: Field, record: Any, span: Any) -> Any:
    return field.codec.locate(record, span)
