"""Runs the Python blocks of the README and of each page, and follows their links."""

import re
from pathlib import Path

import pytest

import robo_datasets as rd

CHECKOUT = Path(__file__).parents[1]
PAGES = [CHECKOUT / "README.md", *sorted((CHECKOUT / "docs").glob("*.md"))]


def program(page):
    blocks = re.findall(r"(<!-- not run: .*? -->\n)?```python\n(.*?)```", page.read_text(), re.DOTALL)
    return "\n".join(code for excuse, code in blocks if not excuse)


@pytest.mark.parametrize("page", [page for page in PAGES if program(page)], ids=lambda page: page.name)
def test_the_examples_run(page, real_pusht, real_data_dir, recordings, tmp_path, run):
    rd.build("car_racing", source=recordings / "npz/carracing-zacwellmer", data_dir=real_data_dir)
    data_dir = tmp_path / "tensorflow_datasets"
    data_dir.mkdir()
    for name in ("pusht", "car_racing"):
        (data_dir / name).symlink_to(real_data_dir / name)
    (tmp_path / "page.py").write_text(program(page))
    run("python", "page.py", cwd=tmp_path, env={"TFDS_DATA_DIR": str(data_dir)})


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for target, anchor in re.findall(
        r"\]\((?!https?:)([^)#\s]*)#?([^)\s]*)\)", re.sub(r"(?s)```.*?```", "", page.read_text())
    ):
        file = page.parent / target if target else page
        assert file.exists(), target
        if anchor:
            headings = re.findall(r"^#+ (.*)", file.read_text(), re.MULTILINE)
            assert anchor in [re.sub(r"[^\w -]", "", heading).lower().replace(" ", "-") for heading in headings]


def test_every_public_name_is_taught():
    manual = "".join(page.read_text() for page in PAGES)
    assert [name for name in rd.__all__ if not (getattr(rd, name) and f"rd.{name}" in manual)] == []
