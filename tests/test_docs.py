import re
import runpy
from pathlib import Path

import pytest
from support import hub_folder

import seqmill
from seqmill.recipe.sources import from_file

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_references_are_current():
    for name, page in runpy.run_path(str(ROOT / "docs/make_references.py"))["PAGES"].items():
        assert (ROOT / "docs" / name).read_text("utf-8") == page(), "run docs/make_references.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        text = (page.parent / file if file else page).read_text("utf-8", "replace")
        headings = re.findall(r"^#+ (.*)", text.lower(), re.MULTILINE)
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings
        ]


def train_briefly(path):
    small = {"model.preset": "tiny", "train.steps": 1, "train.batch_tokens": 256}
    small |= {"valid.max_examples": 3}
    settings = from_file(path)
    for key in settings.keys() & {"data.train", "data.train.source", "data.train.target"}:
        assert Path(settings[key]).is_file()
        small[key] = settings[key.replace("train", "valid")]  # It is smaller.
    if (init := settings.get("model.init", "")).startswith("runs/"):
        train_briefly(path.with_stem(Path(init).name))
    elif init:
        hub_folder(init)
        small |= {"model.preset": None, "train.batch_examples": 1, "valid.max_examples": 1}
    return seqmill.train(path, small)


@pytest.mark.parametrize("path", sorted(ROOT.glob("recipes/*.yaml")), ids=lambda path: path.name)
def test_every_recipe_runs(path, real_data, tmp_path, monkeypatch):
    (tmp_path / "data").symlink_to(real_data)
    (tmp_path / "recipes").symlink_to(path.parent)
    monkeypatch.chdir(tmp_path)
    run = train_briefly(path)
    assert run.finished and max(run.metrics.values()) > 0
