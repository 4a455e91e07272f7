"""What every HDF5 format shares, tried on robomimic files."""

import fsspec
import h5py
import imagecodecs
import numpy as np
import pytest
from imported import Built

import robo_datasets as rd
from robo_datasets import files
from robo_datasets.sources.io import hdf5
from robo_datasets.sources.robomimic import RobomimicReader

ACTIONS = np.arange(6, dtype=np.float32).reshape(3, 2)
FRAMES = np.random.default_rng(0).integers(0, 256, (3, 16, 24, 3), dtype=np.uint8)


@pytest.fixture
def source(tmp_path):
    """Writes a file of one demo, after `change(demo)`."""

    def write(change=lambda demo: None):
        (tmp_path / "source").mkdir(exist_ok=True)
        with h5py.File(tmp_path / "source/a.hdf5", "w") as root:
            root.update({"data/demo_0/actions": ACTIONS, "data/demo_0/obs/image": FRAMES})
            change(root["data/demo_0"])
        return tmp_path / "source/a.hdf5"

    return write


@pytest.mark.parametrize("name", ["lift.hdf5", "episode_0.hdf5", "0mem.hdf5"])
@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda data: data[: len(data) // 2], "truncated"),
        (lambda data: b"", "not HDF5"),
        (lambda data: b"version https://git-lfs.github.com/spec/v1\noid sha256:0\n", "Git LFS pointer.*git lfs pull"),
    ],
)
def test_a_file_that_cannot_be_opened_is_named(tmp_path, source, name, damage, message):
    (tmp_path / name).write_bytes(damage(source().read_bytes()))
    with pytest.raises(rd.Error, match=f"{name} is .*{message}"):
        Built(tmp_path / name, tmp_path / "data")
    assert not list(tmp_path.glob("data/**/dataset_info.json"))


def test_a_truncated_file_among_others_can_be_skipped(tmp_path, source):
    file = source()
    file.with_name("0.hdf5").write_bytes(file.read_bytes()[:-10])
    built = Built(file.parent, tmp_path / "data", skip_bad=True)
    assert list(built.splits) == ["a/demo_0"]
    assert "0.hdf5 is truncated" in built.manifest.skipped[0].reason


def link_outside(demo, outside):
    demo["obs/x"] = h5py.ExternalLink(outside, "x")


def link_outside_by_way_of_another(demo, outside):
    demo.file["door"] = h5py.ExternalLink(outside, "/")
    demo["obs/x"] = h5py.SoftLink("/door/x")


def store_outside(demo, outside):
    demo.create_dataset("obs/x", (3,), "u1", external=[(outside, 0, 3)])


def map_outside(demo, outside):
    layout = h5py.VirtualLayout((3, 2), "f")
    layout[:] = h5py.VirtualSource(outside, "x", (3, 2))
    demo.create_virtual_dataset("obs/x", layout)


@pytest.mark.parametrize("lead_out", [link_outside, link_outside_by_way_of_another, store_outside, map_outside])
def test_nothing_leads_out_of_the_file(tmp_path, source, lead_out):
    with h5py.File(tmp_path / "outside.hdf5", "w") as root:
        root["x"] = ACTIONS
    with pytest.raises(rd.Error, match="a.hdf5: /.* never followed"):
        Built(source(lambda demo: lead_out(demo, str(tmp_path / "outside.hdf5"))), tmp_path / "data")


def blank(demo, shape, dtype, chunks=True):
    demo.create_dataset("obs/x", shape, dtype, chunks=chunks)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda demo: demo.update({"obs/up": demo}), "cycle"),
        (lambda demo: demo.update({"a": h5py.SoftLink("b"), "b": h5py.SoftLink("a")}), "cycle"),
        (lambda demo: demo.update({"a": h5py.SoftLink("/gone")}), "link to nothing"),
        (lambda demo: demo.update({f"copy_{i}": demo["actions"] for i in range(2001)}), "over the limit"),
        (lambda demo: blank(demo, (3, 10**5, 10**5, 3), "u1"), "pixels.*over the limit"),
        (lambda demo: blank(demo, (10**12,), "f"), "steps.*over the limit"),
        (lambda demo: blank(demo, (10**6, 10**6), "f"), "bytes.*over the limit"),
        (lambda demo: blank(demo, (3, 6, 8, 3), "u1", chunks=None), "never written"),
        (lambda demo: blank(demo, (3, 6, 8, 3), "u1", chunks=(1, 6, 8, 3)), "never written"),
    ],
)
def test_cycles_huge_claims_and_unwritten_frames_are_refused(tmp_path, source, change, message):
    with pytest.raises(rd.Error, match=f"a.hdf5: .*{message}"):
        Built(source(change), tmp_path / "data")


def test_arrays_as_other_writers_store_them(tmp_path, source):
    pngs = [imagecodecs.png_encode(frame) for frame in FRAMES]

    def change(demo):
        demo.update({"obs/alias": h5py.SoftLink("/data/demo_0/actions"), "obs/big_endian": ACTIONS.astype(">f8")})
        demo.update({"obs/channel_first": FRAMES.transpose(0, 3, 1, 2), "obs/fixed": np.array(pngs)})
        demo.update({"words": np.array(["é".encode(), b"", b"c"]), "table": np.zeros(3, "f,i"), "one": 1})
        demo.create_dataset("obs/ragged", (3,), h5py.vlen_dtype("u1"))[:] = [np.frombuffer(png, "u1") for png in pngs]
        blank(demo, (3,), "f")

    built = Built(source(change), tmp_path / "data")

    [episode] = built.episodes()
    for name in ("alias", "big_endian"):
        np.testing.assert_array_equal(episode[f"observation/{name}"], ACTIONS, strict=True)
    for name in ("channel_first", "fixed", "ragged"):
        np.testing.assert_array_equal(episode[f"observation/{name}"], FRAMES, strict=True)
    assert episode["words"].tolist() == ["é".encode(), b"", b"c"]
    for phrase in ("left out: table", "left out: one", "observation/x: all or part of it was never written"):
        assert phrase in built.report


def test_a_file_builds_from_a_url(tmp_path, source):
    url = f"memory://{tmp_path.name}"
    fsspec.filesystem("memory").pipe_file(f"{url}/a.hdf5", source().read_bytes())
    np.testing.assert_array_equal(Built(url, tmp_path / "data").dataset.read(0, "observation/image"), FRAMES)


def test_slabs_equal_the_array_for_any_chunking(tmp_path, monkeypatch):
    rng = np.random.default_rng(0)
    for _ in range(30):
        values = rng.integers(0, 999, rng.integers(1, 12, 3))
        monkeypatch.setattr(hdf5, "_SLAB_BYTES", int(rng.integers(1, 500)))
        with h5py.File(tmp_path / "a.h5", "w") as root:
            array = root.create_dataset("x", data=values, chunks=tuple(rng.integers(1, np.add(values.shape, 1))))
            np.testing.assert_array_equal(np.concatenate([*hdf5.slabs(array)]), values)
            np.testing.assert_array_equal(np.concatenate([*hdf5.slabs(array, len(values) - 1)]), values[-1])


def test_a_file_cut_anywhere_is_refused(source):
    file = source()
    whole = file.read_bytes()
    for size in np.random.default_rng(0).integers(0, len(whole), 40):
        file.write_bytes(whole[:size])
        with pytest.raises(rd.Error, match="truncated"):
            RobomimicReader().list_episodes(files.path(file))
