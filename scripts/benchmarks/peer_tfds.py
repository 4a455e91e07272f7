"""Stock TFDS on the 480x640 recording: a dict for each step, with frames that TFDS encodes as JPEG."""

import dataclasses
from collections.abc import Iterator

import numpy as np

from benchmarks import stock
from benchmarks.harness import Figures
from benchmarks.peer_jobs import JOBS

JOB = JOBS["camera"]


@dataclasses.dataclass(frozen=True)
class Steps:
    """Decodes as TFDS encodes. Beam cannot pickle a generator, and a list would hold a whole raw episode."""

    source: str
    number: int

    def __iter__(self) -> Iterator[dict[str, np.ndarray]]:
        episode = JOB.read(self.source, JOB.episodes[self.number])
        for frame, state, action in zip(episode.frames, episode.state, episode.action, strict=True):
            yield {"image": frame, "state": state, "action": action}


def build(source: str, folder: str, on_beam: bool) -> Figures:
    import tensorflow_datasets as tfds
    from tensorflow_datasets.core.utils import gcs_utils

    gcs_utils._is_gcs_disabled = True  # A builder would otherwise look for itself in TFDS's bucket.
    features = {
        "image": tfds.features.Image(shape=JOB.frame_shape, encoding_format="jpeg"),
        "state": tfds.features.Tensor(shape=(JOB.state_width,), dtype=np.float32),
        "action": tfds.features.Tensor(shape=(JOB.action_width,), dtype=np.float32),
    }
    return stock.build(
        features, lambda number: {"steps": Steps(source, number)}, len(JOB.episodes), data_dir=folder, on_beam=on_beam
    )
