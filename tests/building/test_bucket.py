"""Sources and datasets on a real S3 server."""

import copy
import errno
import itertools
import json
import os
import shutil
import threading
import uuid
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numpy as np
import pytest
from benchmarks import servers
from source_files import rollout, shard_bytes, write_pusht, write_rollouts

import robo_datasets as rd
from robo_datasets import files, retries
from robo_datasets.building.run import lock
from robo_datasets.building.run.workers import Signals


@pytest.fixture(scope="module")
def server(tmp_path_factory):
    if not servers.find_weed() and not os.environ.get("ROBO_DATASETS_REQUIRE_SERVERS"):
        pytest.skip("SeaweedFS is not installed, so object storage is not tested")
    with servers.s3_server(tmp_path_factory.mktemp("s3")) as url:
        yield url


@pytest.fixture
def bucket(server):
    return files.path(f"{server}/{uuid.uuid4().hex}")


def upload(local, remote):
    remote.fs.put(str(local), remote.path, recursive=True)
    return str(remote)


def test_build_verify_and_load_in_a_bucket(bucket, tmp_path, cli):
    write_rollouts(tmp_path / "source")
    source = upload(tmp_path / "source", bucket / "my source")
    assert "rd.episodes(" in cli("build", "car_racing", "--source", source, "--data-dir", bucket).stdout
    local = rd.build("car_racing", source=tmp_path / "source", data_dir=tmp_path).data_path
    assert shard_bytes(bucket / "car_racing/1.0.0") == shard_bytes(local)
    assert not list(files.walk(bucket / ".robo_datasets"))
    assert "nothing to do" in cli("build", "car_racing", "--source", source, "--data-dir", bucket).stdout
    assert "6 episodes" in cli("list", "--data-dir", bucket).stdout
    assert rd.verify("car_racing", data_dir=str(bucket), source=source).steps == 27

    for shuffle in ("global", "block"):
        near, far = (
            list(rd.batches(rd.windows(folder, split="train", length=2), batch_size=3, epochs=1, shuffle=shuffle))
            for folder in (local, f"{bucket}/car_racing")
        )
        assert near
        np.testing.assert_equal(far, near)

    shard = next((bucket / "car_racing/1.0.0").glob("*.tfrecord*"))
    shard.write_bytes(shard.read_bytes()[:-1] + b"?")
    assert shard.name in cli("verify", "car_racing", "--data-dir", bucket, status=1).stderr


@pytest.mark.parametrize("zipped", [False, True])
def test_a_zarr_source_in_a_bucket(bucket, tmp_path, zipped):
    arrays = write_pusht(tmp_path / "x.zarr")
    local = Path(shutil.make_archive(tmp_path / "x", "zip", tmp_path / "x.zarr")) if zipped else tmp_path / "x.zarr"
    builder = rd.build("pusht", source=upload(local, bucket / local.name), data_dir=str(bucket))
    assert builder.info.splits["train"].num_examples == 2
    np.testing.assert_array_equal(rd.episodes(builder.data_dir, split="all")[2]["observation/image"], arrays["img"][6:])


@pytest.mark.parametrize("recording", ["robomimic/lift-mh", "lerobot/v30-pusht-video", "rlds/bridge_dataset"])
def test_real_recordings_in_a_bucket_give_the_local_bytes(bucket, recordings, tmp_path, recording):
    far = rd.build(upload(recordings / recording, bucket / "source"), name="x", data_dir=tmp_path / "far")
    near = rd.build(recordings / recording, name="x", data_dir=tmp_path / "near")
    assert shard_bytes(far.data_path) == shard_bytes(near.data_path)


def test_the_real_pusht_has_the_same_bytes_in_a_bucket(bucket, real_pusht, recordings):
    rd.build("pusht", source=recordings / "zarr/pusht", data_dir=str(bucket))
    assert shard_bytes(bucket / "pusht/1.0.0") == shard_bytes(real_pusht)


def test_tfds_build_writes_to_a_bucket(bucket, tmp_path, run):
    write_rollouts(tmp_path)
    run("tfds", "build", "car_racing", "--imports=robo_datasets", "--manual_dir", tmp_path, "--data_dir", bucket)
    assert rd.verify("car_racing", data_dir=str(bucket)).episodes == 6


def test_resume_and_overwrite_in_a_bucket(bucket, tmp_path, capsys):
    def build(**options):
        rd.build("car_racing", source=tmp_path, data_dir=str(bucket), workers=1, eval_fraction=0, **options)

    write_rollouts(tmp_path)
    (tmp_path / "4.npz").write_bytes(b"PK")
    with pytest.raises(rd.Error, match="4.npz"):
        build()
    assert not (bucket / "car_racing").exists()
    np.savez(tmp_path / "4.npz", **rollout(2))
    build()
    assert "4 of 6 shards kept" in capsys.readouterr().err
    build(overwrite=True, num_shards=1)
    assert len(shard_bytes(bucket / "car_racing/1.0.0")) == 2
    assert rd.verify("car_racing", data_dir=str(bucket), source=tmp_path).episodes == 6


def test_the_lock_admits_one_holder_at_a_time(bucket, monkeypatch):
    monkeypatch.setattr(lock, "RENEW_SECONDS", 1.0)
    inside, together = threading.Lock(), threading.Barrier(3)

    def hold(_):
        together.wait()
        with lock.held(bucket / "work") as check:
            alone = inside.acquire(blocking=False)
            check()
            threading.Event().wait(0.2)
            inside.release()
        return alone

    with ThreadPoolExecutor(3) as pool:
        assert list(pool.map(hold, range(3))) == [True] * 3


def test_a_silent_holder_loses_the_lock_and_finds_out(bucket, monkeypatch):
    monkeypatch.setattr(lock, "STALE_SECONDS", 0.3)
    monkeypatch.setattr(lock, "RENEW_SECONDS", 0.5)
    monkeypatch.setattr(lock._Lease, "_renew", lambda self, released: None)
    files.write(bucket / "work.lock/lost", json.dumps({"machine": "another", "pid": 1}).encode())
    with lock.held(bucket / "work") as check_first, lock.held(bucket / "work") as check_second:
        check_second()
        with pytest.raises(rd.Error, match="took over"):
            check_first()


def test_a_beat_that_arrives_after_a_takeover_does_not_bring_the_claim_back(bucket, monkeypatch):
    monkeypatch.setattr(lock, "STALE_SECONDS", 0.5)
    monkeypatch.setattr(lock, "RENEW_SECONDS", 0.05)
    stalled, stalling, taken = lock._Lease(bucket / "work.lock"), threading.Event(), threading.Event()
    write = stalled._write
    with stalled.held("") as check_first:
        stalled._write = lambda: (stalling.set(), taken.wait(), write())
        stalling.wait()
        with lock.held(bucket / "work") as check_second:
            taken.set()
            threading.Event().wait(1)
            check_second()
            with pytest.raises(rd.Error, match="took over"):
                check_first()


@pytest.mark.parametrize("refusal", [PermissionError("Forbidden"), OSError(errno.EBUSY, "SlowDown")])
def test_a_refused_head_is_never_taken_for_absence(bucket, tmp_path, monkeypatch, refusal):
    write_rollouts(tmp_path, [2, 3])
    call, heads, refuse_every = type(bucket.fs)._call_s3, itertools.count(), 2

    async def refusing(self, method, *arguments, **keywords):
        if method == "head_object" and next(heads) % refuse_every == 0:
            raise copy.copy(refusal)
        return await call(self, method, *arguments, **keywords)

    def build(**options):
        return rd.build("car_racing", source=tmp_path, data_dir=str(bucket), workers=1, **options)

    build()
    before = shard_bytes(bucket / "car_racing/1.0.0")
    monkeypatch.setattr(retries, "WAITS_S", (0,))
    with lock.held(bucket / "work") as check, monkeypatch.context() as patch:
        signals = Signals(bucket / "signals")
        signals.start()
        patch.setattr(type(bucket.fs), "_call_s3", refusing)
        check()
        assert (bucket / "car_racing/1.0.0/dataset_info.json").is_file()
        assert not (bucket / "nothing").exists()
        refuse_every = 1
        assert not signals.is_stopped()
        with pytest.raises(OSError, match="Forbidden|SlowDown"):
            build(resize=(4, 4))
    assert shard_bytes(bucket / "car_racing/1.0.0") == before
