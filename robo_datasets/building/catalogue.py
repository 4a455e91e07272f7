"""The registered datasets, and the names that a new one may take."""

import re

from robo_datasets import files, registry
from robo_datasets.building.builder import Builder
from robo_datasets.errors import SetupError, unknown
from robo_datasets.store import locate


def full_names() -> list[str]:
    """Names our datasets and those that the program has defined or imported, config by config."""
    return [
        f"{name}/{config}" if config else name
        for name, cls in sorted(registry.imported_classes().items())
        if issubclass(cls, Builder)
        for config in cls.builder_configs or [None]
    ]


def registered(text: str, data_dir: files.Location | None) -> Builder | None:
    """Returns the builder that "name[/config][:version]" names, or None if no such dataset is registered."""
    name, config, version = locate.split_name(text) or ("", None, None)
    cls = registry.own_or_imported(name)
    if cls is None or not issubclass(cls, Builder):
        return None
    configs = list(cls.builder_configs)
    if config not in configs and (config or (configs and not cls.DEFAULT_BUILDER_CONFIG_NAME)):
        if files.path(text).exists():
            return None
        if config:
            raise unknown("config", config, configs, where=name)
        raise SetupError(f"{name} has several configs. Choose one: {', '.join(f'{name}/{c}' for c in configs)}.")
    builder: Builder = cls(data_dir=data_dir, config=config)
    if version not in (None, str(builder.version)):
        raise SetupError(f"This release builds {name} at version {builder.version}, not {version}.")
    return builder


def check_new_name(name: str, version: str) -> None:
    if not re.fullmatch(r"[a-z][a-z0-9_]{0,99}", name) or name == "downloads":
        raise SetupError(
            f"{name!r} cannot name a dataset. Start with a letter, and use lower-case letters, digits and _ only."
        )
    if registry.belongs_to_tfds(name):
        raise SetupError(
            f"TFDS has a dataset named {name!r}, which tfds.load would open in place of yours. "
            f"Choose another name, such as my_{name}."
        )
    # One of our builders opens whatever is stored under its name, provided that it looks in the same folder.
    owner = registry.own_or_imported(name)
    if owner and not (issubclass(owner, Builder) and not owner.BUILDER_CONFIGS and str(owner.VERSION) == version):
        raise SetupError(f"{name!r} is a registered dataset, which tfds.load would open instead. Choose another name.")
