"""Write a stopped run in the present formats: python tests/stored/make_run.py NAME

Run it for a new format version, and never again for an old one. `expected.json` has what the
stopped model says, and what the same release made of the rest of the run.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path

sys.path.append(str(Path(__file__).parents[1]))

from support import ONE_UPDATE, number_pairs, rows, toy_recipe

import seqmill


def main(folder):
    folder.mkdir()
    os.chdir(folder)
    recipe = toy_recipe(Path(), train=30, valid=3) | {"model.width": 8, "model.ffn": 8}
    recipe |= {"valid.every": 2, "valid.metric": "loss", "checkpoint.keep": 1}
    for _ in range(3):
        run = seqmill.train(recipe, ONE_UPDATE)
    sources, targets = zip(*number_pairs(3, 5), strict=True)
    scores = [x.score for x in seqmill.load(run.path).score(sources, targets)]
    with tempfile.TemporaryDirectory() as scratch:
        whole = seqmill.train(recipe, {"out": scratch})
        expected = {"sources": sources, "targets": targets, "scores": scores}
        expected["losses"] = [row["loss"] for row in rows(whole.path)]
    Path("expected.json").write_text(json.dumps(expected, indent=1, ensure_ascii=False) + "\n")
    shutil.rmtree(run.path / "cache")
    for name in ("report.html", ".seqmill-lock"):
        (run.path / name).unlink(missing_ok=True)


if __name__ == "__main__":
    main(Path(__file__).with_name(sys.argv[1]))
