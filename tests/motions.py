"""Episodes in which the robot and the scene move smoothly throughout."""

import numpy as np
import toy


def moving_episode(seed, steps=40):
    """Returns 20 Hz of noise for a camera, and of circles for the state and for the action that leads it."""
    angles = np.arange(steps)[:, None] / 6 + seed + np.array([0, 2, 4])
    return {
        "observation/image": toy.episode(steps, seed)["observation/image"],
        "observation/state": np.sin(angles).astype(np.float32),
        "action": np.sin(angles + 0.3).astype(np.float32),
        "timestamp": np.arange(steps, dtype=np.float32) / 20,
    }
