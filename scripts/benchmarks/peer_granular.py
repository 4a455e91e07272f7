"""granular with a datapoint for each step, read by ranges, with the index and small columns cached as it advises."""

import time
from typing import Any

import numpy as np

from benchmarks.harness import Figures
from benchmarks.peer_jobs import BATCH_SIZE, JOBS, Job, time_batches


def build(job_name: str, source: str, folder: str) -> Figures:
    import granular

    job, start = JOBS[job_name], time.perf_counter()
    spec = {"episode": "i64", "image": "bytes", "state": "array", "action": "array"}
    with granular.DatasetWriter(folder, spec, granular.encoders) as writer:
        for number, (files, episode) in enumerate(job.encoded_episodes(source)):
            for image, state, action in zip(files, episode.state, episode.action, strict=True):
                writer.append({"episode": number, "image": image, "state": state, "action": action}, flush=False)
            writer.flush()
    return {"seconds": time.perf_counter() - start}


class Windows:
    def __init__(self, job: Job, folder: str) -> None:
        import granular

        self.job = job
        decoders = {name: granular.decoders[name] for name in ("i64", "array")} | {"bytes": bytes}  # These pickle.
        self.reader = granular.DatasetReader(folder, decoders, cache_index=True, cache_keys=("episode", "action"))
        self.anchors = job.anchors(np.array(self._read("episode", 0, range(len(self.reader)))))

    def __len__(self) -> int:
        return len(self.anchors)

    def __getitem__(self, index: int) -> dict[str, np.ndarray]:
        anchor = int(self.anchors[index])
        return {
            "image": self.job.decode(self._read("image", anchor, self.job.frame_offsets)),
            "action": np.stack(self._read("action", anchor, self.job.action_offsets)),
        }

    def _read(self, key: str, anchor: int, offsets: range) -> Any:
        return self.reader[range(anchor + offsets.start, anchor + offsets.stop), (key,)][key]


def load(job_name: str, folder: str, workers: int) -> Figures:
    import granular

    job, started = JOBS[job_name], time.perf_counter()
    source = granular.sources.Epochs(Windows(job, folder), shuffle=True, seed=0)
    loader = granular.Loader(source, batch=BATCH_SIZE, workers=workers, recycle_after=2)  # It closes at exit.
    return time_batches(job, loader, started=started)
