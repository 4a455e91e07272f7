"""released_surface.json lists what the last release offered. Programs rely on it, so entries are only ever added."""

import hashlib
import inspect
import json
from pathlib import Path

import click
import pytest

import robo_datasets as rd
from robo_datasets.cli.main import main

RELEASED = json.loads(Path(__file__).with_name("released_surface.json").read_text())


def resolve(name):
    found = rd
    for part in name.split("."):
        found = getattr(found, part)
    return found


def parameters(function):
    return [
        [each.name, each.kind.name, "required" if each.default is each.empty else repr(each.default)]
        for each in inspect.signature(function).parameters.values()
    ]


def flags(path):
    command = main
    for word in path.split():
        command = command.get_command(click.Context(command), word)
    return {
        option: {"flag": getattr(each, "is_flag", False), "required": each.required}
        for each in command.params
        for option in (each.opts if isinstance(each, click.Option) else [])
    }


@pytest.mark.parametrize("name", RELEASED["calls"])
def test_every_released_call_still_binds(name):
    released, now = RELEASED["calls"][name], parameters(resolve(name))
    assert [each for each in released if each not in now] == []
    positional = [each for each in released if each[1] == "POSITIONAL_OR_KEYWORD"]
    assert now[: len(positional)] == positional
    assert [each for each in now if each not in released and each[2] == "required" and "VAR" not in each[1]] == []


def test_every_released_attribute_exists():
    assert [name for name in RELEASED["attributes"] if not hasattr(*split(name))] == []
    assert issubclass(rd.Error, ValueError)


def split(name):
    owner, _, attribute = name.rpartition(".")
    return resolve(owner) if owner else rd, attribute


@pytest.mark.parametrize("path", RELEASED["commands"])
def test_every_released_command_takes_its_flags(path):
    released, now = RELEASED["commands"][path], flags(path)
    assert {option: now.get(option) for option in released} == released
    assert [option for option in now.keys() - released.keys() if now[option]["required"]] == []


def test_pusht_is_stored_in_the_released_bytes(real_pusht):
    """The bytes are those of the image library in constraints.txt."""
    for pattern, expected in RELEASED["pusht"].items():
        digest = hashlib.sha256()
        for file in sorted(real_pusht.glob(pattern)):
            digest.update(file.read_bytes())
        assert digest.hexdigest() == expected


@pytest.mark.parametrize("shuffle", ["global", "block", "mix"])
def test_a_seed_gives_the_released_order(real_pusht, shuffle):
    assert order(real_pusht, shuffle) == RELEASED["orders"][shuffle]


def order(folder, shuffle):
    windows = rd.windows(folder, length=4, fields=["action"])
    if shuffle == "mix":
        windows = rd.mix([windows, rd.windows(folder, "eval", length=4, fields=["action"])], [0.7, 0.3])
    options = {"shuffle": "block", "memory_budget": 1 << 16} if shuffle == "block" else {}
    batch = next(iter(rd.batches(windows, 6, seed=3, start_step=5000, rank=1, world_size=2, **options)))
    return [batch["episode_index"].tolist(), batch["step_index"].tolist()]
