#!/usr/bin/env python
"""Builds the first three episodes of some OpenX configs, and exports them all to one folder of Rerun recordings."""

import argparse
import sys
from pathlib import Path

import robo_datasets as rd
from robo_datasets.errors import import_extra
from robo_datasets.export.rerun import export_rerun
from robo_datasets.openx import table


def main(argv: list[str] | None = None) -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("configs", nargs="*", metavar="CONFIG", help="default: the six that have a LeRobot conversion")
    parser.add_argument("-o", "--output", type=Path, default=Path("openx_viewer"), help="default: %(default)s")
    parser.add_argument("--source", help="a folder that holds a copy of each; default: download them")
    parser.add_argument("--data-dir", help="where the samples are built; default: OUTPUT/datasets")
    arguments = parser.parse_args(argv)
    # Not TFDS's own folder, where three episodes would pass for the whole dataset.
    data_dir = arguments.data_dir or arguments.output / "datasets"
    try:
        import_extra("rerun", extra="rerun")
        for config in arguments.configs or [row.name for row in table.rows().values() if row.conversion]:
            name = f"openx/{config}"
            rd.build(name, source=arguments.source, data_dir=data_dir, episodes="0:3")
            export_rerun(name, arguments.output, data_dir=data_dir)
    except (rd.Error, OSError) as error:
        sys.exit(f"Error: {error}")


if __name__ == "__main__":
    main()
