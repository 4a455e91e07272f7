"""`Tick` has moved to `workers`."""

from robo_datasets.building.run.workers import Tick as Tick
