"""Write a stopped run of every task in the present formats: python tests/stored/make_runs.py NAME

Run it for a new format version, and never again for an old one. Beside each run, `expected.json`
has what the stopped model says, and the rows that the same release logged for the whole run.
"""

import json
import os
import shutil
import sys
import tempfile
from pathlib import Path
from unittest import mock

TESTS = Path(__file__).resolve().parents[1]
sys.path += [str(TESTS), str(TESTS / "stored/released")]

from stored_outputs import outputs_of  # noqa: E402
from support import ONE_UPDATE, TOY_RECIPES, number_pairs, rows, write_lines, writing_any_bytes  # noqa: E402

import seqmill  # noqa: E402
from seqmill.core.lora.config import Base  # noqa: E402

UPDATES_BEFORE_STOPPING = 3


def classifier_recipe(folder):
    """The outside task that 0.1.0 had as its example, on top of the stored BERT."""
    for split, count in (("train", 12), ("valid", 3)):
        pairs = number_pairs(count, count)
        lines = [line for en, de in pairs for line in (f"{en},en", f"{de},de")]
        write_lines(folder / f"{split}.csv", ["text,label", *lines])
    return {
        "task": "classify:Classify",
        "out": "run",
        "model.init": "../bert/run",
        "data.train": "train.csv",
        "data.valid": "valid.csv",
        "train.batch_examples": 4,
        "train.steps": 6,
        "train.device": "cpu",
        "log.every": 1,
        "log.tensorboard": False,
    }


def lora_recipe(folder):
    """Adapters that teach the stored language model to chat. The run keeps it as `base-model`."""
    recipe = TOY_RECIPES["chat"](folder)
    recipe = {key: x for key, x in recipe.items() if not key.startswith(("model.", "tokenizer."))}
    return recipe | {"model.init": "../causal_lm/run", "model.lora.rank": 2, "optim.lr": 0.01}


def store(name, make_recipe):
    """Write one run, with its data, in the current folder."""
    recipe = make_recipe(Path())
    recipe |= {key: 8 for key in ("model.width", "model.ffn", "model.cell") if key in recipe}
    recipe |= {"valid.every": 2, "checkpoint.keep": 1}
    run = seqmill.train(recipe, ONE_UPDATE)
    while run.step < UPDATES_BEFORE_STOPPING:
        run = seqmill.train(recipe, ONE_UPDATE)
    task = recipe["task"]
    model = seqmill.load(run.path, task=task if ":" in task else None)
    with tempfile.TemporaryDirectory() as scratch:
        unbroken = seqmill.train(recipe, {"out": scratch})
        with writing_any_bytes():
            outputs = outputs_of(model, name if name == "lora" else task)
        expected = {"task": task, "outputs": outputs, "rows": rows(unbroken.path)}
    Path("expected.json").write_text(json.dumps(expected, ensure_ascii=False) + "\n", "utf-8")
    shutil.rmtree(run.path / "cache")
    for name in ("report.html", ".seqmill-lock"):
        (run.path / name).unlink(missing_ok=True)


def main(folder):
    others = {"outside": classifier_recipe, "lora": lora_recipe}
    for name, make_recipe in (TOY_RECIPES | others).items():
        if name == "chat" or (folder / name).exists():  # The LoRA run stands for chat too.
            continue
        (folder / name).mkdir(parents=True)
        os.chdir(folder / name)
        # A LoRA model would otherwise name its base by a path of this machine's.
        with mock.patch.object(Base, "found_in", lambda x, _: x.model_copy(update={"path": None})):
            store(name, make_recipe)


if __name__ == "__main__":
    main(TESTS / "stored" / sys.argv[1])
