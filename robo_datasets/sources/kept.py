"""What readers share in keeping all that a source says."""

from robo_datasets.sources.source import Source
from robo_datasets.store.fields import METADATA


def has_room_for(source: Source, field: str) -> bool:
    """Tells whether to hand over an optional field: not where it is to match a dataset that was built without it."""
    stored = source._stored
    if stored is None or source.options.transform:
        return True
    names = [*(each.name for each in stored.fields), *(METADATA + each.name for each in stored.metadata_fields)]
    return source.options.renamed(field) in names
