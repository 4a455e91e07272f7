"""Gathers what a build did to the data, episode by episode, for the report."""

from collections import Counter
from collections.abc import Iterable

from robo_datasets.store.manifest import Note, NoteKind

_NAMED_EPISODES = 100


class Remarks:
    """What is to be said of one episode."""

    def __init__(self) -> None:
        self._lines: dict[tuple[NoteKind, str, str], None] = {}
        self.non_finite: Counter[str] = Counter()
        self.lossy_cameras: set[str] = set()

    def add(self, kind: NoteKind, field: str, *texts: str) -> None:
        self._lines.update(dict.fromkeys((kind, field, text) for text in texts))

    def notes(self, episode_id: str) -> list[Note]:
        return [Note(kind, text, field, count=1, episodes=(episode_id,)) for kind, field, text in self._lines]


def merge(notes: Iterable[Note]) -> tuple[Note, ...]:
    """Joins notes that say the same of different episodes."""
    counts: Counter[tuple[NoteKind, str, str]] = Counter()
    named: dict[tuple[NoteKind, str, str], list[str]] = {}
    for note in notes:
        key = (note.kind, note.text, note.field)
        counts[key] += note.count
        ids = named.setdefault(key, [])
        ids += note.episodes[: _NAMED_EPISODES - len(ids)]
    return tuple(Note(*key, count=count, episodes=tuple(named[key])) for key, count in counts.items())
