"""Decides each episode's split."""

import hashlib
from collections.abc import Sequence

from robo_datasets.building.options import BuildOptions, check_split_name
from robo_datasets.sources.episode import EpisodeRef
from robo_datasets.store.manifest import Note

DEFAULT_EVAL_FRACTION = 0.1
EVAL_NAMES = ("eval", "val", "valid")


def _draw(episode_id: str) -> float:
    """Returns a number in [0, 1) that depends on the id alone. Changing this would move episodes between splits."""
    return int.from_bytes(hashlib.sha256(episode_id.encode(errors="surrogateescape")).digest()[:6], "big") / 2**48


def assign(episodes: Sequence[EpisodeRef], options: BuildOptions) -> tuple[list[str], list[Note]]:
    """Returns the splits: an episode's own where it has one and no `eval_fraction` is asked for, else by its hash."""
    held_out, notes = options.eval_split_name, []
    own = {episode.split for episode in episodes if episode.split is not None}
    fraction = DEFAULT_EVAL_FRACTION if options.eval_fraction is None else options.eval_fraction
    if own and options.eval_fraction is not None:
        notes.append(Note("conversion", f"--eval-fraction replaces the source's splits ({', '.join(sorted(own))})"))
        own = set()
    names = {name: held_out if name in EVAL_NAMES else name for name in own}
    for name, renamed in sorted(names.items()):
        check_split_name(renamed)
        if name not in (renamed, "eval"):
            notes.append(Note("conversion", f"the source's split {name!r} is named {renamed!r}"))

    splits = [names.get(ref.split or "") or (held_out if _draw(ref.id) < fraction else "train") for ref in episodes]
    if not own and fraction and len(set(splits)) == 1 and splits != ["train"]:
        # The episode nearest the line is the likeliest to keep its side as the data grows.
        empty, nearest = (held_out, min) if splits[0] == "train" else ("train", max)
        position = nearest(range(len(episodes)), key=lambda i: _draw(episodes[i].id))
        splits[position] = empty
        notes.append(
            Note("warning", f"the hash left {empty!r} empty, so episode {episodes[position].id!r} was moved to it")
        )
    return splits, notes
