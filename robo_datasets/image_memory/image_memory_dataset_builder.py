"""The image memory of DVD and BEE."""

from pathlib import Path

import numpy as np
import tensorflow_datasets as tfds

import robo_datasets as rd


class Builder(rd.Builder):
    """Neither project publishes its data, so there is no default source."""

    name = "image_memory"
    VERSION = "1.0.0"
    RELEASE_NOTES = {"1.0.0": "Initial release."}
    FORMAT = "image memory"
    HOMEPAGE = "https://github.com/anniesch/dvd"
    LICENSE = "None stated (by the DVD and BEE code; the recordings are your own)"
    DESCRIPTION = "Episodes of a simulated tabletop arm, from the img_memory folder that DVD or BEE wrote for you."
    CITATION = Path(__file__).with_name("CITATIONS.bib").read_text(encoding="utf-8")
    FEATURES = {
        "observation/image": tfds.features.Image(
            shape=(120, 180, 3), encoding_format="png", doc="The rendered scene, RGB: 120x180 from DVD, 64x64 from BEE."
        ),
        "action": tfds.features.Tensor(
            shape=(5,),
            dtype=np.float32,
            doc="Displacement in x, y and z (-1 to 1), rotation about z (-pi to pi), and gripper (-1 to 1).",
        ),
        "frame_number": tfds.features.Tensor(
            shape=(), dtype=np.int64, doc="The step's position in its episode, from 0."
        ),
    }
    VARYING = ("observation/image", "action")
