"""Windows of any RLDS dataset in pure tf.data, with no index."""

from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np
import tensorflow as tf

from robo_datasets import limits
from robo_datasets.errors import Error, SetupError, counted
from robo_datasets.loading.layout import PAD_SUFFIX, Layout, Offsets, Pads
from robo_datasets.store.codecs import ffmpeg, images, packets
from robo_datasets.store.fields import METADATA
from robo_datasets.store.wire import Malformed

Tensors = dict[str, tf.Tensor]

_RUN_STEPS = 64  # An episode passes through in overlapping runs, so that a long one is never decoded whole.
_MOST_SEARCHED = 5_000  # Episodes in which to look for a first window, when the input may have no end.


def window_dataset(
    dataset: tf.data.Dataset,
    *,
    length: int | None = None,
    offsets: Offsets | None = None,
    fields: Iterable[str] | None = None,
    stride: int = 1,
    pad: Pads = None,
    max_pad: tuple[int, int] | None = None,
) -> tf.data.Dataset:
    """Cuts each record of `dataset`, in order, into the windows that `rd.windows` gives for the same options.

    `steps` may be a nested dataset or, as with `tfds.decode.SkipDecoding`, a dict of columns. Frames that arrive as
    PNG, JPEG or video are decoded if they are asked for. "episode_index" is the metadata's, or else the record's
    position in `dataset`. This call reads up to the first record that holds a window, and raises if there is none.
    """
    spec = dataset.element_spec if isinstance(dataset, tf.data.Dataset) else None
    if not isinstance(spec, Mapping) or not isinstance(spec.get("steps"), tf.data.DatasetSpec | Mapping):
        raise SetupError(
            "window_dataset takes a tf.data.Dataset of RLDS episodes, each a dict with 'steps'. "
            "Give it the result of tfds.load(name, split=...) for one split, without with_info."
        )
    if isinstance(spec["steps"], tf.data.DatasetSpec) and spec["steps"] != tf.data.DatasetSpec(
        spec["steps"].element_spec
    ):
        raise SetupError("window_dataset takes single episodes, and these are batched. Batch the windows instead.")
    available = _flatten(dataset.map(_steps).element_spec.element_spec)
    layout = Layout.parse(
        available,
        where="the dataset's steps",
        length=length,
        offsets=offsets,
        fields=fields,
        stride=stride,
        pad=pad,
        max_pad=max_pad,
        max_per_episode=None,
    )
    for name in layout.offsets:
        if not isinstance(available[name], tf.TensorSpec):
            raise SetupError(f"The field {name!r} is not a plain tensor. Leave it out of `fields`.")
    first_step = _first_step(dataset, layout)
    frame_specs = {name: found for name in layout.offsets if (found := _frame_spec(name, first_step[name]))}

    videos = {name: shape for name in layout.offsets if (shape := _video_shape(name, first_step[name]))}

    def decode(step: Mapping[str, Any], *pixels: tf.Tensor) -> Tensors:
        flat = _flatten(step) | dict(zip(videos, pixels, strict=True))
        frames = {name: _decode(flat[name], frame_spec) for name, frame_spec in frame_specs.items()}
        return {name: flat[name] for name in layout.offsets} | frames

    def cut(position: tf.Tensor, episode: Mapping[str, Any]) -> tf.data.Dataset:
        steps = _steps(episode)
        if videos:
            steps = tf.data.Dataset.zip((steps, *(_video_frames(steps, name, shape) for name, shape in videos.items())))
        steps = steps.map(decode, num_parallel_calls=tf.data.AUTOTUNE, deterministic=True)
        index, start = _metadata(episode, "episode_index", position), _metadata(episode, "first_step", 0)
        return _windows(steps, layout, index, start)

    return dataset.enumerate().flat_map(cut)


def _flatten(tree: Mapping[str, Any], prefix: str = "") -> dict[str, Any]:
    flat = {}
    for key, value in tree.items():
        flat.update(_flatten(value, f"{prefix}{key}/") if isinstance(value, Mapping) else {prefix + key: value})
    return flat


def _steps(episode: Mapping[str, Any]) -> tf.data.Dataset:
    steps = episode["steps"]
    return tf.data.Dataset.from_tensor_slices(steps) if isinstance(steps, Mapping) else steps


def _metadata(episode: Mapping[str, Any], name: str, default: tf.Tensor | int) -> tf.Tensor:
    value = _flatten(episode).get(METADATA + name)
    usable = isinstance(value, tf.Tensor) and value.dtype.is_integer and value.shape == ()
    return tf.cast(value if usable else default, tf.int64)


def _first_step(dataset: tf.data.Dataset, layout: Layout) -> Tensors:
    """Returns a step of the first episode that holds a window."""
    needed = layout.first + layout.tail + 1
    records = int(dataset.cardinality())
    searched = longest = 0
    for steps in dataset.take(records if records >= 0 else _MOST_SEARCHED).map(_steps):
        count = int(steps.cardinality())
        if count < 0:  # As after a filter.
            count = sum(1 for _ in steps.take(needed))
        if count >= needed:
            return _flatten(next(iter(steps)))
        searched, longest = searched + 1, max(longest, count)
    if not searched:
        raise SetupError("The dataset holds no episode. Check its split and filters.")
    raise SetupError(
        f"A window needs an episode of {counted(needed, 'step')}, and the longest of the {searched:,} read has "
        f"{longest:,}. Shorten the window, or pad it with pad='edge'."
    )


def _frame_spec(name: str, value: tf.Tensor) -> tf.TensorSpec | None:
    """Returns what a field decodes to, if this value of it is a PNG or JPEG: tf.data carries no TFDS features."""
    if value.dtype != tf.string or value.shape != () or not images.format_of(value.numpy()):
        return None
    try:
        frame = images.decode(value.numpy())
    except Malformed as error:
        raise Error(f"{name!r} at an episode's first step: {error}. Leave it out of `fields`.") from error
    if frame.shape[2] == 4:
        raise SetupError(
            f"{name!r} holds PNGs of four channels, which TFDS writes both for RGBA and for float32 depth. "
            "Load it without SkipDecoding, or leave it out of `fields`."
        )
    return tf.TensorSpec(frame.shape, frame.dtype)


def _video_shape(name: str, value: tf.Tensor) -> tuple[int, ...] | None:
    """Returns the shape of a field's frames, if this value of it is the first step of stored video."""
    if value.dtype != tf.string or value.shape != () or not value.numpy().startswith(packets.MAGIC):
        return None
    try:
        return next(ffmpeg.decode([packets.parse(value.numpy())])).shape
    except Malformed as error:
        raise Error(f"{name!r} at an episode's first step: {error}. Load it without SkipDecoding.") from error


def _video_frames(steps: tf.data.Dataset, name: str, shape: tuple[int, ...]) -> tf.data.Dataset:
    from robo_datasets.store.codecs.video_feature import frame_dataset

    # Without `take`, tf.data fuses the map with the batch, and makes a call for every place in it.
    whole = steps.map(lambda step: _flatten(step)[name]).take(limits.EPISODE_STEPS).batch(limits.EPISODE_STEPS)
    return whole.flat_map(lambda column: frame_dataset(column, shape, name))


def _decode(data: tf.Tensor, spec: tf.TensorSpec) -> tf.Tensor:
    frame = tf.io.decode_image(data, channels=spec.shape[2], dtype=spec.dtype, expand_animations=False)
    return tf.ensure_shape(frame, spec.shape)


def _windows(
    steps: tf.data.Dataset, layout: Layout, episode_index: tf.Tensor, first_step: tf.Tensor
) -> tf.data.Dataset:
    """Cuts one record. Each window comes from the last run that starts at or before both its anchor and its steps."""
    before, after = max(0, -layout.reach[0]), max(0, layout.reach[1])
    shift = max(_RUN_STEPS, before + after)
    size = shift + before + after

    def cut_run(number: tf.Tensor, run: Tensors) -> tf.data.Dataset:
        start = number * shift
        # A window reaches past a run's end only if the run is short, and then that is the record's end too.
        stop = start + tf.shape(next(iter(run.values())), tf.int64)[0]
        low = tf.where(number == 0, np.int64(layout.first), start + before)
        low += (layout.first - low) % layout.stride
        high = tf.minimum(start + before + shift, stop - layout.tail)

        def gather(anchor: tf.Tensor) -> Tensors:
            window = {"episode_index": episode_index, "step_index": first_step + anchor}
            for name, offsets in layout.offsets.items():
                asked = anchor + offsets
                held = tf.clip_by_value(asked, start, stop - 1)
                values, is_pad = tf.gather(run[name], held - start), asked != held
                if layout.pads[name] == "zero":
                    mask = tf.reshape(is_pad, [-1] + [1] * (values.shape.rank - 1))
                    values = tf.where(mask, tf.zeros((), values.dtype), values)
                window[name], window[name + PAD_SUFFIX] = values, is_pad
            return window

        return tf.data.Dataset.range(low, high, layout.stride).map(gather)

    runs = steps.window(size, shift).flat_map(lambda columns: tf.data.Dataset.zip(columns).batch(size))
    return runs.enumerate().flat_map(cut_run)
