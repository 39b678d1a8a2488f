import re
import runpy
from pathlib import Path

import pytest
from support import hub_folder

import seqmill
from seqmill.recipe.sources import from_file

ROOT = Path(__file__).parents[1]
PAGES = [ROOT / "README.md", *sorted(ROOT.glob("docs/*.md"))]


def test_the_key_reference_is_current():
    script = runpy.run_path(str(ROOT / "docs/make_keys.py"))
    assert script["PAGE"].read_text("utf-8") == script["render"](), "run docs/make_keys.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", page.read_text("utf-8")):
        text = (page.parent / file if file else page).read_text("utf-8")
        headings = re.findall(r"^#+ (.*)", text.lower(), re.MULTILINE)
        assert not anchor or anchor in [
            re.sub(r"[^\w -]", "", h).replace(" ", "-") for h in headings
        ]


@pytest.mark.parametrize("path", sorted(ROOT.glob("recipes/*.yaml")), ids=lambda path: path.name)
def test_every_recipe_runs(path, real_data, tmp_path, monkeypatch):
    (tmp_path / "data").symlink_to(real_data)
    (tmp_path / "recipes").symlink_to(path.parent)
    monkeypatch.chdir(tmp_path)
    small = {"model.preset": "tiny", "train.steps": 2, "valid.max_examples": 5}
    if "data.train" in (settings := from_file(path)):
        assert Path(settings["data.train"]).is_file()
        small["data.train"] = settings["data.valid"]  # It is smaller.
    if "data.train.source" in settings:
        for side in ("source", "target"):
            assert Path(settings[f"data.train.{side}"]).is_file()
            small[f"data.train.{side}"] = settings[f"data.valid.{side}"]
    if "model.init" in settings:
        hub_folder(settings["model.init"])
        small |= {"model.preset": None, "train.batch_examples": 1, "valid.max_examples": 1}
        small["train.steps"] = 1
    run = seqmill.train(path, small)
    assert run.finished and max(run.metrics.values()) > 0
