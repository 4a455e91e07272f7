"""The base class of every dataset: a TFDS builder whose building is ours."""

import functools
import os
import sys
from typing import Any

import fsspec
import tensorflow_datasets as tfds
from etils.epath import gpath

from robo_datasets import files, registry
from robo_datasets.building import engine
from robo_datasets.building.options import BuildOptions, Execution
from robo_datasets.building.output.workspace import Target
from robo_datasets.building.recipe import Recipe
from robo_datasets.errors import Error, SetupError, import_extra
from robo_datasets.store import features
from robo_datasets.store.fields import FLAGS, IDENTITY, METADATA
from robo_datasets.store.manifest import DATASET_INFO

_CACHED = ("info", "_example_specs")


class Builder(Recipe, tfds.core.dataset_builder.FileReaderBuilder, skip_registration=True):  # type: ignore[call-arg]
    """Subclass it with `list_episodes` and `read_episode`. Defining `MyRobot` registers the dataset `my_robot`."""

    VERSION = "1.0.0"

    def __init_subclass__(cls, skip_registration: bool = False, **keywords: Any) -> None:
        name = cls.__dict__.get("name") or tfds.core.naming.camelcase_to_snakecase(cls.__name__)
        # Our own datasets reach TFDS through the registry's provider, under whichever module name they are imported.
        is_ours = cls.__module__.startswith(("robo_datasets.", *(f"{own}.{own}_" for own in registry.DATASETS)))
        if not (skip_registration or is_ours) and (name in registry.DATASETS or registry.belongs_to_tfds(name)):
            raise SetupError(f"The dataset name {name!r} is taken by TFDS or robo_datasets. Rename {cls.__name__}.")
        super().__init_subclass__(skip_registration=skip_registration or is_ours, **keywords)

    def __init__(self, *, data_dir: files.Location | None = None, **keywords: Any) -> None:
        if str(data_dir or os.environ.get("TFDS_DATA_DIR")).startswith("s3://"):
            _open_s3_without_tensorflow()
        super().__init__(data_dir=data_dir and str(files.path(data_dir)), **keywords)

    def __getstate__(self) -> dict[str, Any]:
        # TFDS would construct the builder anew on each worker, losing what `list_episodes` learned.
        return {key: value for key, value in vars(self).items() if key not in _CACHED}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)

    @functools.cached_property
    def info(self) -> tfds.core.DatasetInfo:
        """The stored spec once the dataset is built, and the declared one until then."""
        return self._info()

    def is_prepared(self) -> bool:
        """As TFDS's, without its warning for a dataset that is simply not built yet."""
        return bool((self.data_path / DATASET_INFO).exists())

    def _info(self) -> tfds.core.DatasetInfo:
        if self.is_prepared():
            info = tfds.core.DatasetInfo(builder=self)  # Anything declared here would beat what is stored.
            info.read_from_directory(self.data_dir)
            return info
        steps = {name: value for name, value in self.FEATURES.items() if not name.startswith(METADATA)}
        metadata = {name.removeprefix(METADATA): value for name, value in self.FEATURES.items() if name not in steps}
        declared = features.episode_features(
            features.connectors(FLAGS) | steps, features.connectors(IDENTITY) | metadata
        )
        return tfds.core.DatasetInfo(
            builder=self,
            features=declared if steps else None,
            description=self.DESCRIPTION,
            homepage=self.HOMEPAGE,
            citation=self.CITATION,
            license=self.LICENSE,
        )

    def download_and_prepare(
        self,
        *,
        download_dir: files.Location | None = None,
        download_config: tfds.download.DownloadConfig | None = None,
        file_format: Any = None,
        permissions: Any = None,
    ) -> None:
        """Builds the dataset from `download_config.manual_dir`, or from its default source.

        This replaces TFDS's method, which takes any existing folder for a finished dataset and cannot resume.
        """
        config = download_config or tfds.download.DownloadConfig()
        if tfds.core.FileFormat.from_value(file_format or self.info.file_format or "tfrecord").value != "tfrecord":
            raise SetupError("RLDS is stored as TFRecords. Leave the file format unset.")
        if config.download_mode == tfds.download.GenerateMode.UPDATE_DATASET_INFO:
            raise SetupError("The metadata is written with the data. Build again with --overwrite to update it.")
        request = engine.Request(
            recipe=self,
            target=Target(files.path(self.data_dir_root), self.name, self.builder_config_name, str(self.version)),
            source=config.manual_dir,
            options=BuildOptions.parse(
                # Zero is TFDS's way to ask for no examples; the nearest that we can store is one.
                max_examples_per_split=1 if config.max_examples_per_split == 0 else config.max_examples_per_split,
                num_shards=config.num_shards,
            ),
            execution=Execution(beam_options=config.beam_options, beam_runner=config.beam_runner),
            downloads=lambda: self._make_download_manager(download_dir, config),
            overwrite=config.download_mode.overwrite_dataset,
            accept_any=download_config is None,
        )
        try:
            print(engine.build(request))
        except Error as error:
            if _is_tfds_command():
                raise SystemExit(f"Error: {error}") from error  # It would print a traceback.
            raise
        self._forget_info()

    def _forget_info(self) -> None:
        for key in _CACHED:
            self.__dict__.pop(key, None)
        if str(self.data_dir).startswith("s3://"):
            fsspec.filesystem("s3").invalidate_cache()

    def _download_and_prepare(self, dl_manager: Any, download_config: Any = None) -> None:
        """TFDS requires this hook, which only the method that we replace would call."""
        self.download_and_prepare(download_config=download_config)

    def _origin(self) -> dict[str, str]:
        return {"builder": f"{self.name}/{self.builder_config_name}" if self.builder_config else self.name}


def _is_tfds_command() -> bool:
    return os.path.basename(sys.argv[0]) == "tfds"


def _open_s3_without_tensorflow() -> None:
    """TFDS hands URLs to TensorFlow, which has no S3 driver, unless it is told to use fsspec."""
    import_extra("s3fs", extra="s3")
    os.environ["EPATH_USE_TF"] = "0"
    gpath._is_tf_installed.cache_clear()
    fsspec.filesystem("s3").invalidate_cache()
