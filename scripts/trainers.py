"""Makes the trainers' environments, installs robo-datasets-lite into each, and checks that it reads the same there.

Run it in a full install with the dev extra, which builds the data: `.venv/bin/python scripts/trainers.py [NAME ...]`.
An environment holds the trainer's pins that bear on ours, not its models. It is kept, and made again if they change.
"""

import argparse
import contextlib
import dataclasses
import hashlib
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

ROOT = Path(__file__).resolve().parents[1]


@dataclasses.dataclass(frozen=True)
class Trainer:
    python: str
    pins: str
    conda: str = ""  # What pip would install as gigabytes of CUDA.
    takes_full_install: bool = False


# A newer tensorflow-metadata does not import beside TensorFlow 2.15.
_OLD_PROTOBUF = "protobuf==3.20.3 tensorflow-metadata==1.14.0"
TRAINERS = {
    # OpenVLA's are the same, but for TFDS 4.9.3.
    "octo": Trainer("3.10", f"tensorflow==2.15.0 tensorflow-datasets==4.9.2 numpy==1.24.3 {_OLD_PROTOBUF}"),
    "openpi": Trainer(
        "3.11", f"tensorflow-cpu==2.15.0 tensorflow-datasets==4.9.9 numpy==1.26.4 pillow==11.2.1 {_OLD_PROTOBUF}"
    ),
    "lerobot": Trainer(
        "3.12",
        "lerobot[dataset]==0.7.1",
        conda="ffmpeg=8.1 pytorch-cpu=2.10.0 torchvision=0.25.0=cpu* torchcodec=0.10.0=cpu*",
        takes_full_install=True,
    ),
    "colab": Trainer(  # From googlecolab/backend-info, August 2026.
        "3.13",
        "tensorflow==2.20.0 tensorflow-datasets==4.9.10 tensorflow-metadata==1.21.0 keras==3.13.2 numpy==2.1.3 "
        "pillow==11.3.0 pyarrow==18.1.0 fsspec==2025.3.0 protobuf==5.29.6 grpcio==1.83.0 h5py==3.16.0 click==8.4.2 "
        "cloudpickle==3.1.2 filelock==3.32.3 google-crc32c==1.8.0 huggingface_hub==1.27.0 natsort==8.4.0 psutil==5.9.5 "
        "tqdm==4.67.3 pandas==2.2.3 scipy==1.16.3 requests==2.32.4 etils==1.14.0 cryptography==50.0.0 beartype==0.22.9 "
        "httplib2==0.32.0 jsonpickle==4.1.2 proto-plus==1.28.2 zstandard==0.25.0 PyYAML==6.0.3 "
        "python-dateutil==2.9.0.post0",
        takes_full_install=True,
    ),
}


def run(*command: object, **environment: str) -> str:
    """Returns a command's output, or exits with it."""
    inherited = {key: value for key, value in os.environ.items() if key != "PYTHONPATH"}
    away = ROOT / "scripts"  # In the checkout's root, Python would import the package from there.
    done = subprocess.run([*map(str, command)], capture_output=True, text=True, env=inherited | environment, cwd=away)
    if done.returncode:
        sys.exit(f"{' '.join(map(str, command))} failed:\n{done.stdout}{done.stderr}")
    return done.stdout


def pip(python: Path, *arguments: object) -> str:
    return run(sys.executable, "-m", "pip", "--python", python, "--disable-pip-version-check", *arguments)


def installed(python: Path) -> dict[str, str]:
    return {_key(each["name"]): each["version"] for each in json.loads(pip(python, "list", "--format=json"))}


def _key(name: str) -> str:
    return name.lower().replace("_", "-")


def changes(before: dict[str, str], after: dict[str, str]) -> str:
    return ", ".join(f"{name} {old} to {after[name]}" for name, old in before.items() if after.get(name, old) != old)


def make(trainer: Trainer, folder: Path) -> Path:
    """Returns the Python of the trainer's environment, without our package."""
    python, stamp = folder / "bin/python", folder / "pins"
    if stamp.exists() and stamp.read_text() == repr(trainer):
        pip(python, "uninstall", "--yes", "robo-datasets-lite")
        return python
    if folder.exists() and not stamp.exists():
        sys.exit(f"{folder} was not made by this script. Remove it, or give another --folder.")
    shutil.rmtree(folder, ignore_errors=True)
    conda = next(filter(None, map(shutil.which, ("micromamba", "mamba", "conda"))), None)
    if conda:
        channel = ["--override-channels", "--channel", "conda-forge"]
        run(conda, "create", "--yes", "--prefix", folder, *channel, f"python={trainer.python}", *trainer.conda.split())
    elif base := shutil.which(f"python{trainer.python}"):
        run(base, "-m", "venv", folder)
    else:
        sys.exit(f"This needs micromamba, mamba, conda or python{trainer.python} on the PATH.")
    stamp.write_text("")
    # pip takes many minutes to find what suits an old TensorFlow.
    run(sys.executable, "-m", "uv", "pip", "install", "--python", python, *trainer.pins.split(), "pytest")
    stamp.write_text(repr(trainer))
    return python


def build_data(data_dir: str) -> None:
    import numpy as np

    import robo_datasets as rd

    class Noise(rd.Source):
        RATE_HZ = 10

        def list_episodes(self, source: object) -> list[rd.EpisodeRef]:
            return [rd.EpisodeRef(str(number), (number,), split="train", fingerprint="") for number in range(8)]

        def read_episode(self, episode: rd.EpisodeRef) -> dict:
            rng = np.random.default_rng(int(episode.location[0]))
            return {
                "observation/image": rng.integers(0, 256, (30, 48, 64, 3), dtype=np.uint8),
                "action": rng.normal(size=(30, 7)).astype(np.float32),
            }

    for image_format in ("png", "jpeg", "video"):
        rd.build(Noise, name=f"noise_{image_format}", data_dir=data_dir, image_format=image_format, workers=1)


def batches_hash(data_dir: str) -> str:
    """Hashes 20 shuffled batches of a mixture of PNG, JPEG and video."""
    import robo_datasets as rd

    members = [rd.windows(f"noise_{kind}", length=3, data_dir=data_dir) for kind in ("png", "jpeg", "video")]
    digest = hashlib.sha256()
    for _, batch in zip(range(20), rd.batches(rd.mix(members), 16, seed=0), strict=False):
        for name, values in sorted(batch.items()):
            digest.update(f"{name} {values.dtype} {values.shape}".encode() + values.tobytes())
    return digest.hexdigest()[:16]


def check(name: str, folder: Path, wheel: Path, data_dir: str, expected: str) -> Path:
    """Exits unless the wheel installs beside the trainer's pins, changes none of them and gives the same batches."""
    python = make(TRAINERS[name], folder / name)
    before = installed(python)
    if TRAINERS[name].takes_full_install:
        plan = json.loads(pip(python, "install", "--dry-run", "--quiet", "--report", "-", ROOT))["install"]
        after = {_key(each["metadata"]["name"]): each["metadata"]["version"] for each in plan}
        print(f"{name}: the full install would change {changes(before, after) or 'nothing'}.")
    pip(python, "install", f"{wheel}[video]")
    if changed := changes(before, installed(python)):
        sys.exit(f"{name}: installing robo-datasets-lite changed {changed}.")
    pip(python, "check")
    found = run(python, __file__, "--hash", data_dir).strip()
    if found != expected:
        sys.exit(f"{name}: 20 batches hash to {found}, but to {expected} in the full install.")
    print(f"{name}: robo-datasets-lite changes no package, pip check passes, and 20 batches hash to {found}.")
    return python


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("names", nargs="*", metavar="NAME", help=f"Among {', '.join(TRAINERS)}. Default: all.")
    parser.add_argument("--folder", type=Path, default=ROOT / ".tools/trainers", help="Where the environments go.")
    parser.add_argument("--test", action="store_true", help="Also run the reading tests in each.")
    parser.add_argument("--hash", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.hash:
        return print(batches_hash(options.hash))
    if unknown := set(options.names) - set(TRAINERS):
        parser.error(f"No trainer {', '.join(sorted(unknown))}. Choose among {', '.join(TRAINERS)}.")
    with tempfile.TemporaryDirectory() as scratch:
        shutil.rmtree(ROOT / "lite/build", ignore_errors=True)  # setuptools would pack files that have since gone.
        run(sys.executable, "-m", "pip", "wheel", "--no-deps", "--wheel-dir", scratch, ROOT / "lite")
        with open(os.devnull, "w") as quiet, contextlib.redirect_stdout(quiet):
            build_data(scratch)
        wheel, expected = next(Path(scratch).glob("*.whl")), batches_hash(scratch)
        for name in options.names or TRAINERS:
            python = check(name, options.folder.resolve(), wheel, scratch, expected)
            if options.test:
                pytest = [python.with_name("pytest"), "--quiet", "-p", "no:cacheprovider", ROOT / "tests"]
                print(f"{name}: {run(*pytest, ROBO_DATASETS_BUILD_PYTHON=sys.executable).splitlines()[-1]}")


if __name__ == "__main__":
    main()
