#!/usr/bin/env python
"""Trains a small world model, and compares it on `eval` with repeating the last step. See docs/latents.md.

By default, as in World Models: a VAE on CarRacing's frames, then a recurrent model on windows of its latents.
With --encoder, as in DINO-WM: a frozen encoder's features of PushT, then a model that predicts the next ones.
"""

import argparse
import functools
import math
import sys
from pathlib import Path
from typing import Any

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops
from PIL import Image, ImageDraw

import robo_datasets as rd

CAMERA, MU = "observation/image", "observation/mu"
LATENT_WIDTH = 16
SEEN, DREAMED = 8, 24  # Steps of a window.
HISTORY = 2  # Steps of features that the predictor sees.


def make_encoder(frame_shape: tuple[int, ...]) -> keras.Model:
    """Maps frames from 0 to 1 to (mu, logvar). It has only stock layers, so it loads in safe mode."""
    frames = keras.Input(frame_shape)
    x = layers.Rescaling(2, -1)(frames)
    for filters, size, stride in ((32, 4, 4), (64, 4, 2), (64, 4, 2)):
        x = layers.Conv2D(filters, size, stride, "same", activation="elu")(x)
    x = layers.Dense(256, activation="elu")(layers.Flatten()(x))
    return keras.Model(frames, [layers.Dense(LATENT_WIDTH, name=name)(x) for name in ("mu", "logvar")])


def make_decoder(frame_shape: tuple[int, ...]) -> keras.Model:
    height, width, channels = frame_shape
    grid = (-(-height // 8), -(-width // 8), 32)
    return keras.Sequential(
        [
            keras.Input((LATENT_WIDTH,)),
            layers.Dense(256, activation="elu"),
            layers.Dense(math.prod(grid), activation="elu"),
            layers.Reshape(grid),
            layers.Conv2DTranspose(48, 4, 2, "same", activation="elu"),
            layers.Conv2DTranspose(channels, 4, 4, activation="sigmoid"),
            layers.Cropping2D(((0, -height % 8), (0, -width % 8))),
        ]
    )


class Sampling(layers.Layer):
    """Draws a latent, and adds its divergence from the prior to the loss."""

    def __init__(self) -> None:
        super().__init__()
        self.seeds = keras.random.SeedGenerator()

    def call(self, mu: tf.Tensor, logvar: tf.Tensor) -> tf.Tensor:
        divergence = 0.5 * ops.sum(mu**2 + ops.exp(logvar) - 1 - logvar, axis=-1)
        self.add_loss(3e-5 * ops.mean(divergence))  # Beside a mean over pixels, not their sum.
        return mu + ops.exp(logvar / 2) * keras.random.normal(ops.shape(mu), seed=self.seeds)


def make_dynamics(action_shape: tuple[int, ...]) -> keras.Model:
    """Maps latents [B, T, Z] and their actions to the latents one step later. Untrained, it repeats each."""
    latents, actions = keras.Input((None, LATENT_WIDTH)), keras.Input((None, *action_shape))
    motion = latents - ops.concatenate([latents[:, :1], latents[:, :-1]], axis=1)
    x = layers.Concatenate()([latents, 4 * motion, layers.Reshape((-1, math.prod(action_shape)))(actions)])
    x = layers.Concatenate()([layers.GRU(128, return_sequences=True)(x), 4 * motion])
    return keras.Model((latents, actions), latents + layers.Dense(LATENT_WIDTH, kernel_initializer="zeros")(x) / 4)


def fit(model: keras.Model, batches: tf.data.Dataset, steps: int) -> None:
    model.compile(keras.optimizers.Adam(keras.optimizers.schedules.CosineDecay(2e-3, steps), epsilon=1e-9), "mse")
    model.fit(batches.prefetch(2), steps_per_epoch=steps, shuffle=False, verbose=1 if sys.stdout.isatty() else 2)


def train_vae(dataset: Path, steps: int, seed: int) -> tuple[keras.Model, keras.Model]:
    frames = rd.windows(dataset, split="train", length=1, fields=[CAMERA])
    shape = frames[0][CAMERA].shape[1:]
    encoder, decoder = make_encoder(shape), make_decoder(shape)
    batches = rd.batches(frames, batch_size=32, seed=seed).as_dataset()
    vae = keras.Model(encoder.input, decoder(Sampling()(*encoder.output)))
    fit(vae, batches.map(lambda batch: (tf.cast(batch[CAMERA][:, 0], tf.float32) / 255,) * 2), steps)
    return encoder, decoder


def train_dynamics(latents: Path, steps: int, seed: int) -> keras.Model:
    windows = rd.windows(latents, split="train", length=SEEN + DREAMED, fields=[MU, "action"])
    model = make_dynamics(windows[0]["action"].shape[1:])
    batches = rd.batches(windows, batch_size=32, seed=seed).as_dataset()
    fit(model, batches.map(lambda batch: ((batch[MU][:, :-1], batch["action"][:, :-1]), batch[MU][:, 1:])), steps)
    return model


def report(model: keras.Model, dataset: Path, field: str, seen_steps: int, noun: str) -> None:
    """Prints the mean squared error of the next step, over every step of `eval` that has enough steps before it."""
    windows = rd.windows(dataset, split="eval", length=seen_steps + 1, fields=[field, "action"])
    errors: dict[str, list[float]] = {}
    for batch in rd.batches(windows, batch_size=32, shuffle=None, epochs=1, drop_remainder=False):
        seen, truth = np.split(batch[field].astype(np.float32), [seen_steps], axis=1)
        predicted = model.predict_on_batch((seen, batch["action"][:, :-1]))
        for name, guess in {f"repeating the last {noun}": seen, "the model": predicted}.items():
            errors.setdefault(name, []).extend(np.square(guess[:, -1:] - truth).reshape(len(truth), -1).mean(axis=1))
    for name, values in errors.items():
        print(f"Mean squared error on eval of {name}: {np.mean(values):.6f}")


def dream(dynamics: keras.Model, seen: np.ndarray, actions: np.ndarray) -> np.ndarray:
    """Extends latents [B, SEEN, Z] to the length of `actions`, feeding the model its own predictions."""
    latents = np.zeros((*actions.shape[:2], LATENT_WIDTH), np.float32)
    latents[:, :SEEN] = seen
    for step in range(SEEN, actions.shape[1]):
        latents[:, step] = dynamics.predict_on_batch((latents, actions))[:, step - 1]  # It never looks ahead.
    return latents


def save_dream(dynamics: keras.Model, decoder: keras.Model, dataset: Path, latents: Path, file: Path) -> None:
    """Draws a few windows from early in `eval` episodes, while the car is near the track, at every other step."""
    truth, encoded = (rd.windows(each, split="eval", length=SEEN + DREAMED, stride=40) for each in (dataset, latents))
    rows = []
    for index in range(min(3, len(truth))):
        window = encoded[index]
        dreamed = dream(dynamics, window[MU][None, :SEEN], window["action"][None])[0]
        decoded = [np.round(255 * decoder.predict_on_batch(each)) for each in (window[MU], dreamed)]
        for title, frames in zip(("truth", "VAE", "dream"), (truth[index][CAMERA], *decoded), strict=True):
            row = Image.fromarray(np.hstack(list(frames[SEEN - 1 :: 2])).astype(np.uint8))
            ImageDraw.Draw(row).text((2, 0), title, stroke_width=1, stroke_fill="black")
            rows.append(np.asarray(row))
        rows.append(np.full_like(rows[-1][:6], 255))
    Image.fromarray(np.vstack(rows[:-1])).save(file)


def skip_frames(episode: dict[str, Any], skip: int) -> dict[str, Any] | None:
    """Keeps one step in `skip`, with all the actions until the next one side by side."""
    steps = len(episode["action"]) // skip
    if not steps:
        return None
    actions = episode["action"][: steps * skip].reshape(steps, -1)
    return {**rd.take(episode, slice(0, steps * skip, skip)), "action": actions}


def encode_some(dataset: Path, arguments: argparse.Namespace) -> Path:
    """Encodes some steps of the first few episodes of each split. A second run finds them done."""
    counts = {"train": arguments.episodes, "eval": -(-arguments.episodes // 6)}
    chosen = [each["episode_index"] for side in counts for each in rd.episodes(dataset, side).metadata[: counts[side]]]
    skip = functools.partial(skip_frames, skip=arguments.frame_skip)
    place = {"data_dir": arguments.output, "overwrite": arguments.overwrite}
    frames = rd.build(dataset, name="frames", episodes=chosen, fields=[CAMERA, "action"], transform=skip, **place)
    return Path(
        rd.encode(frames.data_dir, encoder=arguments.encoder, name="features", dtype="float16", **place).data_dir
    )


def make_predictor(field: Any, actions: Any) -> keras.Model:
    """Maps features [B, HISTORY, ..., D] and their actions to the next features. Untrained, it repeats the last.

    `field` and `actions` are their statistics. Patches that make a square are taken for a grid.
    """
    *places, width = field.mean.shape
    side = math.isqrt(count := math.prod(places))
    grid = (side, side) if side**2 == count else (count, 1)
    seen, acted = keras.Input((HISTORY, *field.mean.shape)), keras.Input((HISTORY, *actions.mean.shape))
    scale = float(field.std.mean()) + 1e-6
    centred = layers.Reshape((HISTORY, *grid, width))((seen - field.mean.astype(np.float32)) / scale)
    moves = layers.Flatten()(layers.Normalization(mean=actions.mean, variance=actions.std**2 + 1e-6)(acted))

    # Each patch gets its own reading of the actions, since PushT's are places in the picture.
    at_patch = layers.Dense(count * 8)(layers.Dense(64, activation="gelu")(moves))
    x = layers.Dense(48)(layers.Concatenate()([centred[:, step] for step in range(HISTORY)]))
    x += layers.Dense(48)(layers.Reshape((*grid, 8))(at_patch))
    for reach in (1, 2):
        x += layers.Conv2D(48, 3, padding="same", dilation_rate=reach)(ops.gelu(layers.LayerNormalization()(x)))
    kept = layers.Dense(1, kernel_initializer="zeros")(x) / 4
    change = layers.Dense(width, kernel_initializer="zeros")(x) / 4 + kept * centred[:, -1]
    return keras.Model((seen, acted), seen[:, -1:] + scale * layers.Reshape((1, *field.mean.shape))(change))


def predict_features(dataset: Path, arguments: argparse.Namespace) -> None:
    features = encode_some(dataset, arguments)
    first = rd.windows(features, length=1, fields=["observation"])[0]
    name = MU if MU in first else max(first, key=lambda key: (first[key].dtype == np.float16, np.size(first[key])))
    stats = rd.statistics(features, fields=[name, "action"])
    model = make_predictor(stats[name], stats["action"])

    def example(batch: dict[str, tf.Tensor]) -> tuple[Any, tf.Tensor]:
        values = tf.cast(batch[name], tf.float32)
        return (values[:, :-1], batch["action"][:, :-1]), values[:, -1:]

    print(f"Training the predictor of {name}")
    windows = rd.windows(features, split="train", length=HISTORY + 1, fields=[name, "action"])
    batches = rd.batches(windows, batch_size=min(8, len(windows)), seed=arguments.seed).as_dataset()
    fit(model, batches.map(example), arguments.rnn_steps)
    report(model, features, name, HISTORY, "step")


def predict_latents(dataset: Path, arguments: argparse.Namespace) -> None:
    output = arguments.output
    print("Training the VAE")
    encoder, decoder = train_vae(dataset, arguments.vae_steps, arguments.seed)
    encoder.save(output / "encoder.keras")
    built = rd.encode(dataset, encoder=output / "encoder.keras", name="latents", data_dir=output, overwrite=True)
    latents = Path(built.data_dir)

    print("Training the recurrent model")
    dynamics = train_dynamics(latents, arguments.rnn_steps, arguments.seed)
    report(dynamics, latents, MU, SEEN, "latent")
    save_dream(dynamics, decoder, dataset, latents, output / "dream.png")
    print(f"Saved {output / 'dream.png'}")


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", nargs="?", help="a built dataset; default: car_racing, or pusht with --encoder")
    parser.add_argument("--data-dir", help="where it is built; default: as TFDS")
    parser.add_argument("--vae-steps", type=int, help="without --encoder; default: 2500")
    parser.add_argument(
        "--rnn-steps", "--steps", type=int, help="of the predictor; default: 1000, or 400 with --encoder"
    )
    parser.add_argument("--encoder", help="a frozen encoder in place of the VAE, such as hf:facebook/dinov2-small")
    parser.add_argument("--episodes", type=int, help="with --encoder: episodes of train to use; default: 24")
    parser.add_argument("--frame-skip", type=int, help="with --encoder: use one frame in this many; default: 5")
    parser.add_argument(
        "--overwrite", action="store_true", help="replace an earlier run's features, as a VAE always does"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("-o", "--output", type=Path, default="runs/world_model", help="a folder; default: %(default)s")
    arguments = parser.parse_args(argv)
    defaults = {"vae_steps": 2500, "rnn_steps": 1000}
    if arguments.encoder:
        defaults = {"episodes": 24, "frame_skip": 5, "rnn_steps": 400}
    for name in ("episodes", "frame_skip", "vae_steps", "rnn_steps"):
        flag, value = f"--{name.replace('_', '-')}", getattr(arguments, name)
        if value is None:
            setattr(arguments, name, defaults.get(name))
        elif value < 1:
            parser.error(f"{flag} must be at least 1")
        elif name not in defaults:
            parser.error(f"{flag} has no effect {'with' if arguments.encoder else 'without'} --encoder")
    name = arguments.name or ("pusht" if arguments.encoder else "car_racing")
    dataset = Path(rd.info(name, data_dir=arguments.data_dir)["folder"])
    # A dataset that will not do should fail now, and not after training.
    length = (HISTORY + 1) * arguments.frame_skip if arguments.encoder else SEEN + DREAMED
    rd.windows(dataset, split="eval", length=length, fields=[CAMERA, "action"])
    arguments.output.mkdir(parents=True, exist_ok=True)
    keras.utils.set_random_seed(arguments.seed)
    (predict_features if arguments.encoder else predict_latents)(dataset, arguments)


if __name__ == "__main__":
    try:
        main()
    except rd.Error as error:
        sys.exit(f"Error: {error}")
