"""Exports episodes as Rerun recordings, a file each."""

import math
from typing import Any, NamedTuple

import numpy as np
from upath import UPath

from robo_datasets import files, progress
from robo_datasets.errors import SetupError, import_extra
from robo_datasets.export.output import writing
from robo_datasets.export.rerun_folder import RerunFolder
from robo_datasets.selection import EpisodeChoice
from robo_datasets.store import roles
from robo_datasets.store.codecs import images
from robo_datasets.store.dataset import Dataset
from robo_datasets.store.fields import Field

_FOCAL_SIDES = 1.2  # The estimated focal length, in longer sides of the frame.
_ESTIMATED = f"Estimated, not calibrated: focal length is {_FOCAL_SIDES} times the longer side, the pose arbitrary."


class Exported(NamedTuple):
    folder: UPath  # Of this dataset's recordings.
    written: int
    skipped: int  # Finished before.
    notes: list[str]


def export_rerun(
    name: files.Location,
    output: files.Location,
    *,
    data_dir: files.Location | None = None,
    split: str = "all",
    episodes: EpisodeChoice | None = None,
) -> Exported:
    """Writes `output`/NAME/episode_NNNNNN.rrd for each episode not yet there, and lists them in manifest.json."""
    rr = import_extra("rerun", extra="rerun")
    dataset = Dataset(name, data_dir)
    chosen = dataset.select(split, episodes).tolist()
    with RerunFolder(files.path(output), dataset) as folder:
        missing = [episode for episode in chosen if not folder.is_finished(episode)]
        for episode in progress.bar("Exporting", total=len(missing), unit="episodes", over=missing):
            with writing(folder.file(episode)) as temporary:
                temporary.write_bytes(_Recording(rr, dataset, episode, build=folder.build).encode())
            folder.add(episode)
    notes = [] if dataset.manifest.rate_hz else [f"No rate is known: `time` assumes {roles.ASSUMED_RATE_HZ:g} Hz."]
    return Exported(folder.path, len(missing), len(chosen) - len(missing), folder.notes + notes)


class _Recording:
    """One episode. It has a stream of its own, so the caller's global Rerun state is left alone."""

    def __init__(self, rr: Any, dataset: Dataset, episode: int, *, build: str) -> None:
        self.rr, self.dataset, self.episode = rr, dataset, episode
        self.index = int(dataset.episode_indices[episode])
        application = dataset.name.replace("/", "-")
        self.stream = rr.RecordingStream(application, recording_id=f"{build[:16]}-{self.index:06d}")

    def encode(self) -> bytes:
        """Returns the file's content. Rerun's own file sink would hang on a full disk."""
        if not self.rr.is_enabled(self.stream):
            raise SetupError("The environment variable RERUN switches Rerun off. Unset it, or set RERUN=on.")
        sink = self.rr.binary_stream(self.stream)
        try:
            self.stream.send_blueprint(self._blueprint())
            self._log()
            return bytes(sink.read())
        finally:
            self.stream.disconnect()

    def _log(self) -> None:
        rr = self.rr
        self.stream.send_recording_name(f"{self.dataset.name}, episode {self.index}")
        for number, camera in enumerate(roles.cameras(self.dataset)):
            self._log_camera(camera, number)
        for field in roles.vectors(self.dataset):
            values = self.dataset.read(self.episode, field.name).reshape(-1, field.size).astype(np.float64)
            for label, series in zip(roles.labels(field), values.T, strict=True):
                entity = self._entity(field, label) if field.shape else self._entity(field)
                self.stream.log(entity, rr.SeriesLines(names=label), static=True, strict=True)
                self._send(entity, np.arange(len(series)), rr.Scalars.columns(scalars=series))
        for step, text in roles.instructions(self.dataset, self.episode):
            self._send("instruction", np.array([step]), rr.TextDocument.columns(text=[text], media_type=["text/plain"]))

    def _log_camera(self, camera: Field, number: int) -> None:
        rr = self.rr
        height, width = camera.shape[:2]
        self.stream.log(
            self._entity(camera),
            rr.Transform3D(translation=[float(number), 0.0, 0.0]),  # In a row, so that no camera hides another.
            rr.Pinhole(focal_length=_FOCAL_SIDES * max(height, width), width=width, height=height),
            rr.AnyValues(estimated=True, note=_ESTIMATED),
            static=True,
            strict=True,
        )
        entity = self._entity(camera, "image")
        is_depth = camera.dtype != "uint8" and math.prod(camera.shape[2:]) == 1
        for start, stop in roles.pieces(self.dataset, self.episode, camera):
            if camera.is_camera and camera.dtype in ("uint8", "uint16"):
                blobs = self.dataset.read_encoded(self.episode, camera.name, start, stop)
                kind = rr.EncodedDepthImage if is_depth else rr.EncodedImage
                media_types = [f"image/{images.format_of(blob)}" for blob in blobs]  # A spec may say PNG of a JPEG.
                self._send(entity, np.arange(start, stop), kind.columns(blob=blobs, media_type=media_types))
                continue
            # Tensors, and floats packed into a PNG's four channels, are no picture files that Rerun could show.
            for step, frame in enumerate(self.dataset.read(self.episode, camera.name, start, stop), start):
                self.stream.set_time("frame", sequence=step)
                self.stream.set_time("time", duration=self._times(np.array(step))[()])
                self.stream.log(entity, rr.DepthImage(frame) if is_depth else rr.Image(frame), strict=True)

    def _send(self, entity: str, steps: np.ndarray, values: Any) -> None:
        times = [self.rr.TimeColumn("frame", sequence=steps), self.rr.TimeColumn("time", duration=self._times(steps))]
        self.stream.send_columns(entity, indexes=times, columns=values, strict=True)

    def _times(self, steps: np.ndarray) -> np.ndarray:
        return np.asarray(np.round(steps * 1e9 / roles.playback_hz(self.dataset))).astype("timedelta64[ns]")

    def _entity(self, field: Field, *below: str) -> str:
        """Returns a field's entity path, escaped so that any name is taken as it is."""
        return str(self.rr.new_entity_path([*field.name.split("/"), *below]))

    def _blueprint(self) -> Any:
        """Lays out the instruction, the cameras and a plot for each field, where Rerun would give one a dimension."""
        views = self.rr.blueprint
        cameras, vectors = roles.cameras(self.dataset), roles.plotted(self.dataset)
        has_instruction = bool(roles.instructions(self.dataset, self.episode))
        rows = [
            (1, [views.TextDocumentView(origin="instruction")] if has_instruction else []),
            (4, [views.Spatial2DView(origin=self._entity(each), name=each.name) for each in cameras]),
            (3, [views.TimeSeriesView(origin=self._entity(each), name=each.name) for each in vectors]),
        ]
        layout = views.Vertical(
            *(views.Grid(*row) for _, row in rows if row), row_shares=[share for share, row in rows if row]
        )
        return views.Blueprint(layout, views.TimePanel(timeline="time", state="collapsed"), collapse_panels=True)
