"""Hashes a callable by its code and the values that it holds, the same way in every process.

A pickle would not do: it names a module's function without its code, and stamps a Keras model with the time.
"""

import contextlib
import dis
import functools
import hashlib
import sys
import sysconfig
import types
from collections.abc import Iterator, Mapping
from pathlib import PurePath
from typing import Any

import numpy as np

_LIBRARY_FOLDERS = tuple(sysconfig.get_path(name) for name in ("stdlib", "purelib", "platlib"))
_PLAIN = (type(None), bool, int, float, complex, str, bytes, range, PurePath, np.generic, np.dtype)


def digest(function: object, *, code_only: bool = False) -> str:
    """Follows closures, defaults, globals and attributes as far as libraries, and takes the weights of their models.

    With `code_only`, a function's variables are passed over, unless they hold further code.
    """
    result = hashlib.sha256()
    seen: dict[int, tuple[int, object]] = {}  # Holds each object, so that no other can take its id.
    pending = [function]
    while pending:
        value = pending.pop()
        if isinstance(value, _PLAIN):
            result.update(repr(value).encode())
        elif id(value) in seen:
            result.update(f"<same as {seen[id(value)][0]}>".encode())
        elif isinstance(value, np.ndarray) and not value.dtype.hasobject:
            result.update(f"{value.dtype}{value.shape}".encode() + value.tobytes())
        else:
            seen[id(value)] = len(seen), value
            parts = list(_parts(value))
            if code_only and isinstance(value, types.FunctionType):
                parts = [part for part in parts if isinstance(part, types.CodeType | types.FunctionType | type)]
            result.update(f"<{type(value).__name__} of {len(parts)}>".encode())
            pending += parts
    return result.hexdigest()


def _parts(value: Any) -> Iterator[object]:
    if isinstance(value, types.CodeType):
        yield from (value.co_code, *value.co_names, *value.co_consts)
    elif isinstance(value, types.FunctionType):
        yield value.__code__
        yield from (value.__defaults__, value.__kwdefaults__, *_closure(value))
        if not _in_library(value.__module__):
            yield from _globals(value)
    elif isinstance(value, types.MethodType):
        yield from (value.__func__, value.__self__)
    elif isinstance(value, functools.partial):
        yield from (value.func, value.args, value.keywords)
    elif isinstance(value, types.ModuleType):
        yield value.__name__
    elif isinstance(value, type):
        yield value.__qualname__
        if not _in_library(value.__module__):
            yield from (*value.__bases__, *_methods(value))
    elif isinstance(value, Mapping):
        yield from (part for item in value.items() for part in item)
    elif isinstance(value, list | tuple | np.ndarray):
        yield from value
    elif isinstance(value, set | frozenset):
        yield from sorted(map(repr, value))
    else:
        yield type(value)
        yield from _state(value)


def _state(value: Any) -> Iterator[object]:
    kind = type(value)
    if hasattr(kind, "get_weights"):  # Keras.
        yield value.get_weights()
    elif hasattr(kind, "state_dict"):  # PyTorch.
        yield value.state_dict()
    elif hasattr(kind, "requires_grad"):  # A PyTorch tensor.
        yield value.detach().cpu().float().numpy()
    elif hasattr(kind, "__array__"):
        with contextlib.suppress(TypeError, ValueError, NotImplementedError):  # A symbolic tensor has no values.
            yield np.asarray(value)
    elif hasattr(value, "__wrapped__"):  # A cached or compiled function.
        yield value.__wrapped__
    else:
        attributes, is_own = getattr(value, "__dict__", {}), not _in_library(kind.__module__)
        yield {name: held for name, held in attributes.items() if is_own or isinstance(held, np.ndarray)}


def _closure(function: types.FunctionType) -> Iterator[object]:
    for cell in function.__closure__ or ():
        if cell != types.CellType():  # A variable that is not yet assigned has no contents.
            yield cell.cell_contents


def _methods(kind: type) -> list[object]:
    return [member for member in vars(kind).values() if isinstance(member, types.FunctionType)]


def _globals(function: types.FunctionType) -> Iterator[object]:
    """Yields the globals that the function uses, and what it may take from those that are the user's modules."""
    instructions = list(_instructions(function.__code__))
    attributes = [each.argval for each in instructions if each.opname in ("LOAD_ATTR", "LOAD_METHOD")]
    for name in (each.argval for each in instructions if each.opname == "LOAD_GLOBAL"):
        yield (value := function.__globals__.get(name))
        if isinstance(value, types.ModuleType) and not _in_library(value.__name__):
            yield from map(vars(value).get, attributes)


def _instructions(code: types.CodeType) -> Iterator[dis.Instruction]:
    yield from dis.get_instructions(code)
    for constant in code.co_consts:
        if isinstance(constant, types.CodeType):
            yield from _instructions(constant)


def _in_library(module_name: str | None) -> bool:
    if (module_name or "").partition(".")[0] in (*sys.builtin_module_names, "robo_datasets"):
        return True
    file = getattr(sys.modules.get(module_name or ""), "__file__", None)
    return (file or "").startswith(_LIBRARY_FOLDERS)
