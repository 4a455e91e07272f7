"""Lance with a row for each step, read as its PyTorch guide advises: one `take` a batch, under its own loader."""

import time
from collections.abc import Iterator
from typing import Any

import numpy as np

from benchmarks.harness import Figures
from benchmarks.peer_jobs import BATCH_SIZE, JOBS, Job, shuffled_for_ever, time_batches


def build(job_name: str, source: str, folder: str) -> Figures:
    import lance
    import pyarrow as pa

    job, start = JOBS[job_name], time.perf_counter()
    schema = pa.schema(
        {
            "episode": pa.int32(),
            "image": pa.binary(),
            "state": pa.list_(pa.float32(), job.state_width),
            "action": pa.list_(pa.float32(), job.action_width),
        }
    )

    def record_batches() -> Iterator[pa.RecordBatch]:
        for number, (files, episode) in enumerate(job.encoded_episodes(source)):
            yield pa.record_batch([[number] * len(files), files, [*episode.state], [*episode.action]], schema=schema)

    lance.write_dataset(record_batches(), folder, schema=schema)
    return {"seconds": time.perf_counter() - start}


class Windows:
    """Opens the table in each worker, as Lance's `SafeLanceDataset` does for single rows."""

    def __init__(self, job: Job, folder: str) -> None:
        self.job, self.folder = job, folder
        self.table: Any = None

    def __getitems__(self, anchors: list[int]) -> list[dict[str, np.ndarray]]:
        import lance

        if self.table is None:
            self.table = lance.dataset(self.folder)
        files = self._take("image", anchors, self.job.frame_offsets).to_numpy(zero_copy_only=False)
        actions = self._take("action", anchors, self.job.action_offsets).flatten().to_numpy()
        return [
            {"image": self.job.decode(clip), "action": action.reshape(-1, self.job.action_width)}
            for clip, action in zip(np.split(files, len(anchors)), np.split(actions, len(anchors)), strict=True)
        ]

    def _take(self, column: str, anchors: list[int], offsets: range) -> Any:
        return self.table.take(np.add.outer(anchors, offsets).ravel(), columns=[column])[column].combine_chunks()


def load(job_name: str, folder: str, workers: int) -> Figures:
    import lance
    from lance.torch.data import get_safe_loader

    job, started = JOBS[job_name], time.perf_counter()
    anchors = job.anchors(lance.dataset(folder).to_table(columns=["episode"])["episode"].to_numpy())
    loader = get_safe_loader(Windows(job, folder), BATCH_SIZE, workers, sampler=shuffled_for_ever(anchors))
    return time_batches(job, loader, started=started)
