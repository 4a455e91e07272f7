"""One self-contained page about a dataset. This module gathers the facts as JSON, and page.js draws them."""

import base64
import hashlib
import html
import importlib.resources
import io
import json
import math
import re
import string
from collections.abc import Sequence
from typing import Any

import numpy as np

from robo_datasets import progress
from robo_datasets.checking import camera_faults, timing
from robo_datasets.checking.findings import Finding, build_command, examine, spelled
from robo_datasets.checking.preview import pictures
from robo_datasets.checking.survey import Survey, as_matrix
from robo_datasets.errors import counted, listed
from robo_datasets.store import roles
from robo_datasets.store.dataset import Dataset
from robo_datasets.store.fields import Field
from robo_datasets.store.manifest import Manifest

_CLIPS, _MAX_CLIPS = 6, 12  # Episodes that play: by default, and when they are chosen.
_CLIP_FRAMES = 600
_CLIP_HEIGHT, _CLIP_WIDTH = 320, 1280
_CLIP_LINES = 128
_CLIP_INSTRUCTIONS = 100
_VIDEO_BYTES = 4_000_000  # For all clips together.
_PLOT_VALUES = 300_000  # Likewise.
_HISTOGRAMS = 600
_BINS = 32
_MIN_PLAYBACK_HZ = 2  # Slower is not worth watching, and x264 cannot cap a video under 1,000 bit/s.


def render(dataset: Dataset, *, split: str, playing: Sequence[int] | None) -> tuple[str, list[Finding]]:
    """Returns the page about a split, and its findings. `playing` gives positions; by default a few are picked."""
    survey = Survey(dataset, dataset.select(split).tolist())
    findings = examine(survey)
    played = _pick(survey, findings) if playing is None else playing
    played = [episode for episode in played if dataset.lengths[episode]]
    clips, facts = played[:_MAX_CLIPS], dataset.manifest
    content = {
        "name": dataset.name,
        "split": split,
        "about": {
            "Version": facts.version,
            "Source": facts.source.path,
            "Robot": facts.robot,
            "Licence": facts.license,
        },
        "rateHz": facts.rate_hz,
        "conventions": [*facts.conventions.items()],
        "command": build_command(dataset),
        "indices": spelled(dataset.episode_indices.tolist()),
        "seconds": facts.rate_hz and sum(_duration(survey, episode, facts.rate_hz) for episode in survey.episodes),
        "episodes": len(survey.episodes),
        "steps": survey.steps,
        "cameras": _cameras(dataset),
        "findings": [_finding(finding) for finding in findings if finding.kind != "sampled"],
        "splits": _splits(survey),
        "lengths": _histogram(dataset.lengths[survey.episodes].astype(np.float64)),
        "fields": [[field.name, field.describe(), field.doc] for field in facts.fields],
        "metadataFields": [[field.name, field.describe(), field.doc] for field in facts.metadata_fields],
        "distributions": _distributions(survey, findings),
        "clips": [
            _clip(dataset, episode, share=1 / len(clips)) for episode in progress.bar("Clips", clips, unit="episodes")
        ],
        "unplotted": _plotted(dataset)[1],
        "notes": _notes(facts),
        "skipped": _skipped(facts),
        "sampling": _sampling(survey, played),
    }
    return _fill(dataset.name, content), findings


def _fill(title: str, content: dict[str, Any]) -> str:
    folder = importlib.resources.files(__package__)
    names = ("page.html", "page.css", "page.js", "player.js")
    template, style, *scripts = (folder.joinpath(name).read_text("utf-8") for name in names)
    script = "".join(scripts)
    # With no "<" in it, no text can end the element that holds the JSON. The script sets text and never markup.
    data = json.dumps(content, separators=(",", ":"), allow_nan=False).replace("<", "\\u003c")
    script_hash = base64.b64encode(hashlib.sha256(script.encode()).digest()).decode()
    return string.Template(template).substitute(
        title=html.escape(title), style=style, script=script, script_hash=script_hash, data=data
    )


def _pick(survey: Survey, findings: Sequence[Finding]) -> list[int]:
    """Takes the first episode of each split, one of each finding, and then evenly spaced ones."""
    dataset, episodes = survey.dataset, survey.episodes
    firsts = {dataset.split_of(episode): episode for episode in reversed(episodes)}.values()
    flagged = np.searchsorted(dataset.episode_indices, [finding.episodes[0] for finding in findings]).tolist()
    others = [episodes[number] for number in roles.spread(len(episodes), _CLIPS)]
    return sorted([*dict.fromkeys([*firsts, *flagged, *others])][:_CLIPS])


def _finding(finding: Finding) -> dict[str, Any]:
    return {
        "kind": finding.kind,
        "text": finding.text,
        "episodes": spelled(finding.episodes),
        "groups": finding.groups,
        "copies": spelled(finding.copies),
    }


def _duration(survey: Survey, episode: int, rate_hz: float) -> float:
    return int(survey.dataset.lengths[episode]) / survey.other_rates.get(episode, rate_hz)


def _notes(manifest: Manifest) -> list[tuple[str, str]]:
    """Returns the kind and the text of each line of the build's report."""
    found = []
    for note in manifest.notes:
        episodes = f" ({counted(note.count, 'episode')}: {listed(note.episodes, total=note.count, most=3)})"
        found.append((str(note.kind), f"{note.field}: " * bool(note.field) + note.text + episodes * bool(note.count)))
    return found


def _skipped(manifest: Manifest) -> list[tuple[int, str, str]]:
    """Returns, for each reason, how many episodes were skipped for it, their ids, and the first one's own words."""
    alike: dict[str, list[Any]] = {}
    for skip in manifest.skipped:
        alike.setdefault(re.sub(r"\d+", "", skip.reason.replace(skip.episode_id, "")), []).append(skip)
    return [(len(each), listed([skip.episode_id for skip in each]), each[0].reason) for each in alike.values()]


def _cameras(dataset: Dataset) -> list[tuple[str, float]]:
    """Returns each camera's name and the ratio of its width to its height."""
    return [(camera.name, camera.shape[1] / camera.shape[0]) for camera in roles.cameras(dataset)]


def _splits(survey: Survey) -> list[list[Any]]:
    dataset, rows = survey.dataset, []
    for split in dataset.splits:
        lengths = dataset.lengths[np.intersect1d(dataset.select(split), survey.episodes)]
        if len(lengths):
            rows.append([split, len(lengths), *map(float, [lengths.sum(), *np.quantile(lengths, [0, 0.5, 1])])])
    return rows


def _rounded(values: Sequence[float] | np.ndarray) -> list[float | None]:
    """Returns what float32 can tell apart in few characters, with None for NaN."""
    return [float(f"{value:.7g}") if math.isfinite(value) else None for value in values]


def _histogram(values: np.ndarray, span: tuple[float, float] | None = None) -> dict[str, Any]:
    """Counts finite values in equal bins over `span`, by default their own. Few whole numbers get a bin each."""
    if not len(values):
        return {"counts": []}
    low, high = span or (values.min(), values.max())
    is_discrete = high - low < _BINS and bool((values % 1 == 0).all())
    bins = int(high - low) + 1 if is_discrete or low == high else _BINS
    counts = np.bincount(((values - low) / ((high - low) or 1) * bins).astype(int).clip(max=bins - 1), minlength=bins)
    figures = _rounded([low, high, values.mean(), values.std()])
    return {"counts": counts.tolist(), **dict(zip(("min", "max", "mean", "std"), figures, strict=True))}


def _within(sizes: dict[str, int], budget: int) -> list[str]:
    """Returns the names, in order, whose sizes fit a budget together."""
    kept = []
    for name, size in sizes.items():
        if size <= budget:
            kept.append(name)
            budget -= size
    return kept


def _drawn(survey: Survey) -> list[str]:
    return _within({name: seen.field.size for name, seen in survey.vectors.items()}, _HISTOGRAMS)


def _distributions(survey: Survey, findings: Sequence[Finding]) -> list[dict[str, Any]]:
    flags = {(finding.field, label): finding.kind for finding in findings for label in finding.dimensions}
    fields = []
    for name in _drawn(survey):
        seen = survey.vectors[name]
        dimensions = [
            {"name": label, "flag": flags.get((name, label)), **_histogram(values, (low, high))}
            for label, values, low, high in zip(
                roles.labels(seen.field), seen.samples(), seen.low, seen.high, strict=True
            )
        ]
        fields.append({"name": name, "dimensions": dimensions})
    return fields


def _plotted(dataset: Dataset) -> tuple[list[Field], list[str]]:
    """Returns the fields that the player plots, and the names of those that it has no room for."""
    wanted = [field.name for field in roles.numbers(dataset) if roles.is_signal(field) or field.name == "reward"]
    kept = _within({field.name: field.size for field in roles.vectors(dataset) if field.name in wanted}, _CLIP_LINES)
    return [dataset.fields[name] for name in kept], [name for name in wanted if name not in kept]


def _clip(dataset: Dataset, episode: int, *, share: float) -> dict[str, Any]:
    """Returns one episode's video and plots, which take `share` of the page's budgets."""
    plotted, clock, declared = _plotted(dataset)[0], timing.clock(dataset), dataset.manifest.rate_hz
    length, lines = int(dataset.lengths[episode]), sum(field.size for field in plotted)
    stride = math.ceil(length / min(_CLIP_FRAMES, _PLOT_VALUES * share // max(lines, 1)))
    steps = range(0, length, stride)
    times = timing.seconds(dataset.read(episode, clock.name), declared) if clock else None
    true_hz = (roles.playback_hz(dataset) if times is None else (length - 1) / times[-1]) / stride
    rate_hz = max(true_hz, _MIN_PLAYBACK_HZ)
    if times is None and declared:
        times = np.arange(length) / declared
    return {
        "index": int(dataset.episode_indices[episode]),
        "id": str(dataset.metadata(episode).get("episode_id", "")),
        "split": dataset.split_of(episode),
        "steps": length,
        "stride": stride,
        "frames": len(steps),
        "playbackHz": rate_hz,
        "speed": rate_hz / true_hz,
        "seconds": None if times is None else _rounded(times[::stride]),
        "instructions": roles.instructions(dataset, episode)[:_CLIP_INSTRUCTIONS],
        "video": _video(dataset, episode, steps, rate_hz, size=_VIDEO_BYTES * share),
        "plots": [
            {
                "name": field.name,
                "labels": roles.labels(field),
                "lines": [*map(_rounded, as_matrix(field, dataset.read(episode, field.name)[::stride]).T)],
            }
            for field in plotted
        ],
    }


def _video(dataset: Dataset, episode: int, steps: range, rate_hz: float, *, size: float) -> str | None:
    """Returns an MP4 of at most about `size` bytes, in base64."""
    cameras = roles.cameras(dataset)
    if not cameras:
        return None
    height = pictures.fit(cameras, height=_CLIP_HEIGHT, width=_CLIP_WIDTH)
    stream, frames = io.BytesIO(), pictures.side_by_side(dataset, episode, steps, height)
    pictures.write_mp4(stream, frames, rate_hz=rate_hz, bits_per_s=int(8 * size / (len(steps) / rate_hz + 2)))
    return base64.b64encode(stream.getvalue()).decode()


def _sampling(survey: Survey, played: Sequence[int]) -> list[str]:
    """Says what was looked at, and so what the page cannot vouch for."""
    dataset, total = survey.dataset, len(survey.episodes)
    seen = len(camera_faults.sample(dataset, survey.episodes))
    wide = [field.name for field in roles.numbers(dataset) if field.size > roles.MAX_DIMENSIONS]
    undrawn = sorted(set(survey.vectors) - set(_drawn(survey)))
    lines = {
        f"Every number of {counted(total, 'episode')} was read.": True,
        f"Repeated frames were sought in {camera_faults.RUN_FRAMES} steps in a row.": roles.cameras(dataset),
        "No field holds the time, so the rate was not checked.": not survey.clock,
        f"Too wide to check for constants and outliers, or to draw: {listed(wide)}.": wide,
        f"Checked but not drawn, to keep the page small: {listed(undrawn)}.": undrawn,
        f"Histograms, means and deviations come from a random {survey.sampled_steps:,} of the {survey.steps:,} steps. "
        "Least and greatest values are exact.": survey.sampled_steps < survey.steps,
        f"Cameras were checked, and duplicates compared, at up to {camera_faults.FRAMES_PER_EPISODE} evenly spaced "
        f"steps of an episode. Blank and frozen frames were sought in {seen:,} of {counted(total, 'episode')}. "
        "A fault between those steps is not seen.": roles.cameras(dataset),
        f"The player holds {min(len(played), _MAX_CLIPS)} of {counted(total, 'episode')}, each as at most "
        f"{_CLIP_FRAMES} compressed frames and {_CLIP_LINES} plotted lines.": True,
        f"Chosen but left out of the player: {counted(len(played) - _MAX_CLIPS, 'episode')}.": len(played) > _MAX_CLIPS,
        f"No rate is known; without times, it plays at {roles.ASSUMED_RATE_HZ:g} Hz.": not dataset.manifest.rate_hz,
    }
    return [line for line, applies in lines.items() if applies]
