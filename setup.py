"""Packaging. The lower bounds are versions that the tests have run with; constraints.txt pins the newest of them."""

from pathlib import Path

from setuptools import find_packages, setup

EXTRAS = {
    "dask": ["dask[distributed]>=2026.11"],
    "gcs": ["gcsfs>=2026.12"],
    "hf": ["torch>=2.4", "transformers>=4.45"],
    "record": ["gymnasium[box2d]>=1.4"],
    "rerun": ["rerun-sdk>=0.47"],
    "ros": ["rosbags>=0.11.9", "mcap>=1.6", "lz4>=4.4", "zstandard>=0.23", "pyyaml>=6"],
    "s3": ["s3fs>=2026.9"],
}
DEVELOPMENT = ["mypy>=2.5", "pytest>=9.2", "pytest-xdist>=3.9", "ruff>=0.17"]

setup(
    name="robo_datasets",
    version="2.0.0",
    description="Robot-learning datasets as verified, ordinary RLDS, with a loader that shuffles globally.",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    python_requires=">=3.11",
    packages=find_packages(include=["robo_datasets", "robo_datasets.*"]),
    package_data={"": ["py.typed", "*.bib", "*.md", "*.toml", "*.tsv", "*.html", "*.css", "*.js"]},
    install_requires=[
        "apache-beam>=2.78",
        "av>=18.1",
        "click>=8.5",
        "cloudpickle>=3.1",
        "filelock>=4.7",
        "fsspec>=2026.9",
        "google-crc32c>=1.9",
        "h5py>=3.14",
        "huggingface_hub>=1.2",
        "imagecodecs>=2026.3",
        "importlib_resources>=7.1",  # This and mlcroissant: the `tfds` command needs them but does not say so.
        "loky>=3.7",
        "mlcroissant>=1.1",
        "msgspec>=0.23",
        "natsort>=8.4",
        "numcodecs>=0.16.6",
        "numpy>=2.4",
        "pillow>=13.0",
        "psutil>=7.2",
        "pyarrow>=25.0",
        "tensorflow>=2.22",
        "tensorflow-datasets>=4.9.10,<4.10",  # We use a few of its private names.
        "tqdm>=4.70",
        "universal_pathlib>=0.3.11",
        "zarr>=3.1",
    ],
    extras_require={**EXTRAS, "dev": DEVELOPMENT},
    entry_points={"console_scripts": ["robo-datasets = robo_datasets.cli.main:main"]},
)
