#!/usr/bin/env python
"""Trains a small world model on CarRacing: a VAE on frames, then a recurrent model on windows of its latents.

Build the dataset first, with `robo-datasets build car_racing --source DIR`. See docs/latents.md.
"""

import argparse
import math
import sys
from pathlib import Path

import keras
import numpy as np
import tensorflow as tf
from keras import layers, ops
from PIL import Image, ImageDraw

import robo_datasets as rd

CAMERA, MU = "observation/image", "observation/mu"
LATENT_WIDTH = 16
SEEN, DREAMED = 8, 24  # Steps of a window.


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


def evaluate(dynamics: keras.Model, latents: Path) -> dict[str, float]:
    """Returns the mean squared error of the next latent, over every step of `eval` that has SEEN steps before it."""
    windows = rd.windows(latents, split="eval", length=SEEN + 1, fields=[MU, "action"])
    errors: dict[str, list[float]] = {}
    for batch in rd.batches(windows, batch_size=64, shuffle=None, epochs=1, drop_remainder=False):
        seen, actions, truth = batch[MU][:, :-1], batch["action"][:, :-1], batch[MU][:, -1]
        guesses = {"repeating the last latent": seen, "the model": dynamics.predict_on_batch((seen, actions))}
        for name, guess in guesses.items():
            errors.setdefault(name, []).extend(np.square(guess[:, -1] - truth).mean(axis=1))
    return {name: float(np.mean(values)) for name, values in errors.items()}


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


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("name", nargs="?", default="car_racing", help="a built dataset; default: %(default)s")
    parser.add_argument("--data-dir", help="where it is built; default: as TFDS")
    parser.add_argument("--vae-steps", type=int, default=2500, help="default: %(default)s")
    parser.add_argument("--rnn-steps", type=int, default=1000, help="default: %(default)s")
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("-o", "--output", type=Path, default="runs/world_model", help="a folder; default: %(default)s")
    arguments = parser.parse_args(argv)
    if min(arguments.vae_steps, arguments.rnn_steps) < 1:
        parser.error("--vae-steps and --rnn-steps must be at least 1")
    output, dataset = arguments.output, Path(rd.info(arguments.name, data_dir=arguments.data_dir)["folder"])
    # A dataset that will not do should fail now, and not after training.
    rd.windows(dataset, split="eval", length=SEEN + DREAMED, fields=[CAMERA, "action"])
    output.mkdir(parents=True, exist_ok=True)
    keras.utils.set_random_seed(arguments.seed)

    print("Training the VAE")
    encoder, decoder = train_vae(dataset, arguments.vae_steps, arguments.seed)
    encoder.save(output / "encoder.keras")
    built = rd.encode(dataset, encoder=output / "encoder.keras", name="latents", data_dir=output, overwrite=True)
    latents = Path(built.data_dir)

    print("Training the recurrent model")
    dynamics = train_dynamics(latents, arguments.rnn_steps, arguments.seed)
    for name, error in evaluate(dynamics, latents).items():
        print(f"Mean squared error on eval of {name}: {error:.6f}")
    save_dream(dynamics, decoder, dataset, latents, output / "dream.png")
    print(f"Saved {output / 'dream.png'}")


if __name__ == "__main__":
    try:
        main()
    except rd.Error as error:
        sys.exit(f"Error: {error}")
