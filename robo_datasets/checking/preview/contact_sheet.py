"""Lays evenly spaced frames of episodes out as one picture."""

from collections.abc import Sequence

from PIL import Image, ImageDraw, ImageFont

from robo_datasets import progress
from robo_datasets.checking.preview import pictures
from robo_datasets.errors import SetupError
from robo_datasets.store import roles
from robo_datasets.store.dataset import Dataset

_COLUMNS = 8
_MAX_ROWS = 200
_MIN_HEIGHT, _MAX_HEIGHT, _MAX_WIDTH = 96, 192, 256  # Of one frame.
_GAP, _LINE = 6, 18
_PAPER, _INK, _FAINT = "#e9ecf1", "#1b2230", "#5b6577"


def draw(dataset: Dataset, episodes: Sequence[int]) -> Image.Image:
    """Returns a titled row for each camera of each episode. One camera of one episode gets three rows."""
    cameras = roles.cameras(dataset)
    strips = [(episode, camera) for episode in episodes for camera in cameras]
    if len(strips) > _MAX_ROWS:
        raise SetupError(f"A contact sheet holds {_MAX_ROWS} rows, not {len(strips):,}. Choose fewer --episodes.")
    most = _COLUMNS * (3 if len(strips) == 1 else 1)
    steps = {episode: roles.spread(int(dataset.lengths[episode]), most) for episode in episodes}
    height = min(max(pictures.tallest(cameras), _MIN_HEIGHT), _MAX_HEIGHT)
    height = min(pictures.fit([camera], height=height, width=_MAX_WIDTH) for camera in cameras)
    across, down = max(*pictures.widths(cameras, height), _MIN_HEIGHT) + _GAP, height + _LINE
    strip_heights = [_LINE + _GAP + -(-len(steps[episode]) // _COLUMNS) * down for episode, _ in strips]

    sheet = Image.new("RGB", (_GAP + _COLUMNS * across, _GAP + sum(strip_heights)), _PAPER)
    pen, top = ImageDraw.Draw(sheet), _GAP
    title_font, font = ImageFont.load_default(13), ImageFont.load_default(11)
    for (episode, camera), strip_height in progress.bar(
        "Drawing", total=len(strips), unit="rows", over=zip(strips, strip_heights, strict=True)
    ):
        title = f"{dataset.name}, episode {dataset.episode_indices[episode]} ({dataset.split_of(episode)})"
        pen.text((_GAP, top), f"{title}: {camera.name}", _INK, title_font)
        for number, picture in enumerate(pictures.of_camera(dataset, episode, camera, steps[episode], height)):
            x, y = _GAP + number % _COLUMNS * across, top + _LINE + number // _COLUMNS * down
            sheet.paste(Image.fromarray(picture), (x, y))
            pen.text((x, y + height + 2), f"step {steps[episode][number]}", _FAINT, font)
        top += strip_height
    return sheet
