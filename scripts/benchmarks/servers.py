"""A Dask cluster and an S3 server on the loopback interface, for the benchmark and the tests."""

import contextlib
import dataclasses
import os
import shutil
import socket
import sys
import time
from collections.abc import Callable, Iterator
from pathlib import Path

import psutil

BUCKET = "robots"


def _free_ports(count: int) -> list[int]:
    with contextlib.ExitStack() as stack:
        return [stack.enter_context(socket.create_server(("127.0.0.1", 0))).getsockname()[1] for _ in range(count)]


@contextlib.contextmanager
def _running(command: list[str], folder: Path) -> Iterator[psutil.Popen]:
    with (folder / "log").open("ab") as log:
        process = psutil.Popen(command, cwd=folder, stdout=log, stderr=log)
    try:
        yield process
    finally:
        with contextlib.suppress(psutil.NoSuchProcess):
            for each in [*process.children(recursive=True), process]:
                each.kill()
        process.wait()


def _wait_for(attempt: Callable[[], object], folder: Path) -> None:
    for _ in range(600):
        with contextlib.suppress(OSError):
            attempt()
            return
        time.sleep(0.2)
    raise TimeoutError((folder / "log").read_text()[-3000:])


@dataclasses.dataclass(frozen=True)
class Cluster:
    options: str  # For --beam-pipeline-options.
    workers: list[psutil.Popen]


@contextlib.contextmanager
def dask_cluster(folder: Path, *, workers: int) -> Iterator[Cluster]:
    """Starts `dask scheduler` and single-threaded `dask worker` processes, which see none of the caller's modules."""
    import distributed

    dask, [port] = str(Path(sys.executable).with_name("dask")), _free_ports(1)
    address = f"tcp://127.0.0.1:{port}"
    quiet = ["--host", "127.0.0.1", "--no-dashboard", "--dashboard-address", "127.0.0.1:0"]
    worker = [dask, "worker", address, *quiet, "--nthreads", "1", "--no-nanny", "--memory-limit", "0"]
    with contextlib.ExitStack() as stack:
        stack.enter_context(_running([dask, "scheduler", "--port", str(port), *quiet], folder))
        started = [stack.enter_context(_running(worker, folder)) for _ in range(workers)]
        with distributed.Client(address, timeout=120) as client:
            client.wait_for_workers(workers, timeout=120)
        yield Cluster(f"runner=DaskRunner,dask_client_address={address}", started)


def find_weed() -> str | None:
    """Finds SeaweedFS on the path, or where scripts/test installs it."""
    return shutil.which("weed") or shutil.which("weed", path=Path(__file__).parents[2] / ".tools/seaweedfs/bin")


@contextlib.contextmanager
def s3_server(folder: Path) -> Iterator[str]:
    """Starts SeaweedFS with one bucket, points the environment at it, and yields the bucket's URL."""
    import s3fs

    services = [f"{name}.port{grpc}" for name in ("master", "volume", "filer", "s3") for grpc in ("", ".grpc")]
    ports = dict(zip(services, _free_ports(len(services)), strict=True))
    command = [str(find_weed()), "server", f"-dir={folder}", "-ip=127.0.0.1", "-ip.bind=127.0.0.1", "-s3"]
    command += ["-master.telemetry=false", "-s3.port.iceberg=0", "-master.volumeSizeLimitMB=64", "-volume.max=50"]
    command += [f"-{service}={port}" for service, port in ports.items()]
    saved = dict(os.environ)
    os.environ.update(
        AWS_ENDPOINT_URL=f"http://127.0.0.1:{ports['s3.port']}",
        AWS_ACCESS_KEY_ID="local",
        AWS_SECRET_ACCESS_KEY="local",
        AWS_EC2_METADATA_DISABLED="true",
    )
    s3fs.S3FileSystem.clear_instance_cache()
    try:
        with _running(command, folder):
            _wait_for(lambda: socket.create_connection(("127.0.0.1", ports["s3.port"])).close(), folder)
            store = s3fs.S3FileSystem()
            _wait_for(lambda: store.makedirs(BUCKET, exist_ok=True), folder)
            _wait_for(lambda: store.pipe_file(f"{BUCKET}/ready", b"1"), folder)
            yield f"s3://{BUCKET}"
    finally:
        os.environ.clear()
        os.environ.update(saved)
        s3fs.S3FileSystem.clear_instance_cache()
