"""Loads an encoder, tells it from any other, and checks what it returns."""

import hashlib
import os
import pkgutil
import sys
import tempfile
import threading
from collections.abc import Callable, Mapping
from pathlib import Path
from typing import Any

import numpy as np

from robo_datasets import files
from robo_datasets.building import code_identity
from robo_datasets.errors import SetupError, describe

EncodeFunction = Callable[[np.ndarray], Any]

# Threads take turns: a model may reuse its buffers, and spreads one batch over the cores itself.
_turn = threading.Lock()


class Encoder:
    """A function, a Keras model, "MODULE:FUNCTION" or the path of a .keras file, which each process loads once."""

    def __init__(self, source: EncodeFunction | files.Location) -> None:
        self.function: EncodeFunction | None = None
        self._file = self._file_hash = ""
        if callable(source):
            self.name, self.function = getattr(source, "__name__", type(source).__name__), source
        elif str(source).lower().endswith(".keras"):
            self.name, self._file = files.path(source).name, str(files.path(source))
            self._file_hash = hashlib.sha256(_read_model(self._file)).hexdigest()
        else:
            self.name, self.function = str(source), _import_function(str(source))

    def __getstate__(self) -> dict[str, Any]:
        return {**vars(self), "function": None} if self._file else vars(self)

    def identity(self, latents: np.ndarray) -> str:
        """Returns a hash of the model's file, or of the function and the latents that it gave for some fixed frames.

        Those latents show weights that the function reads from elsewhere.
        """
        if self._file:
            return self._file_hash
        return hashlib.sha256(code_identity.digest(self.function).encode() + latents.tobytes()).hexdigest()

    def __call__(self, frames: np.ndarray, *, where: str) -> np.ndarray:
        """Maps uint8 frames [B, H, W, C] to mu and logvar, as float32 [2, B, Z]."""
        scaled = np.divide(frames, 255, dtype=np.float32)
        given = f"{where}: given frames of shape {list(frames.shape)}, the encoder {self.name}"
        with _turn:
            if self.function is None:
                self.function = self._load_model(self._file)
            try:
                result = getattr(self.function, "predict_on_batch", self.function)(scaled)
                if isinstance(result, Mapping) and {"mu", "logvar"} <= result.keys():
                    result = result["mu"], result["logvar"]
                parts = result if isinstance(result, tuple | list) else [result]
                arrays = [np.asarray(part).astype(np.float32) for part in parts if not isinstance(part, Mapping)]
            except Exception as error:
                raise SetupError(f"{given} failed with {describe(error)}") from error
        shapes = [list(array.shape) for array in arrays]
        if len(shapes) != 2 or shapes[0] != shapes[1] or shapes[0][:-1] != [len(frames)] or not shapes[0][-1]:
            found = f"arrays of shape {', '.join(map(str, shapes))}" if shapes else f"a {type(result).__name__}"
            raise SetupError(f"{given} returned {found}. It must return (mu, logvar), each [{len(frames)}, Z].")
        for name, array in zip(("mu", "logvar"), arrays, strict=True):
            if not np.isfinite(array).all():
                raise SetupError(f"{given} returned NaN or infinity in {name}. Check its weights.")
        return np.stack(arrays)

    def _load_model(self, file: str) -> EncodeFunction:
        content = _read_model(file)
        if hashlib.sha256(content).hexdigest() != self._file_hash:
            raise SetupError(f"{file} changed while encoding. Run the command again, with a file that stays as it is.")
        import keras

        with tempfile.TemporaryDirectory() as folder:  # Keras opens only a local name that ends in lower case.
            copy = Path(folder, "encoder.keras")
            copy.write_bytes(content)
            try:
                model: EncodeFunction = keras.saving.load_model(copy, compile=False, safe_mode=True)
            except Exception as error:
                reason = describe(error).replace(str(copy), file).split(". ")[0][:300]
                raise SetupError(
                    f"{file} does not load as a Keras model in safe mode ({reason}). If it has Lambda or custom layers "
                    "and you trust it, load it in a function and give that as MODULE:FUNCTION."
                ) from error
        return model


def _read_model(file: str) -> bytes:
    if not files.path(file).is_file():
        raise SetupError(f"No encoder at {file}. Give a file that Keras's model.save wrote, where workers can read it.")
    with files.open_source(file) as stream:
        return stream.read()


def _import_function(name: str) -> EncodeFunction:
    advice = "Give FILE.keras, or MODULE:FUNCTION with a module (no .py) that is installed or in the current folder."
    if ":" not in name:
        raise SetupError(f"Cannot read {name!r} as an encoder. {advice}")
    if os.getcwd() not in sys.path:
        sys.path.append(os.getcwd())
    try:
        function: EncodeFunction = pkgutil.resolve_name(name)
    except Exception as error:
        raise SetupError(f"Cannot import the encoder {name!r} ({describe(error)}). {advice}") from error
    if not callable(function):
        raise SetupError(f"The encoder {name!r} is a {type(function).__name__}, not a function. {advice}")
    return function
