"""Small corpora in several scripts, and the data that a recipe makes of them."""

import json
import random
import unicodedata

from support import TOY_RECIPES, write_lines

from seqmill.recipe.sources import from_mapping
from seqmill.training.setup.prepare import build_data
from seqmill.training.setup.request import read_request
from seqmill.training.setup.resolve import resolve_recipe

SOURCE_WORDS = "café naïve señor żółw ёжик город 東京 שלום ılık fjord über año".split()  # noqa: SIM905
TARGET_WORDS = "Straße größer élève οδός 大阪 Ärger niño šest hôtel ölçü øl més".split()  # noqa: SIM905


def sentences(count, seed, words=SOURCE_WORDS, length=9):
    draws = random.Random(seed)
    return [" ".join(draws.choices(words, k=length)) + "." for _ in range(count)]


def pairs(count, seed):
    return list(zip(sentences(count, seed), sentences(count, -seed - 1, TARGET_WORDS), strict=True))


def disguised(text):
    """The same text in another case, spacing and Unicode form."""
    return (
        unicodedata.normalize("NFD", text.upper())
        .replace(" ", "\u00a0 ")
        .replace(".", " ．\u200b ")
    )


def table(path, rows):
    return str(write_lines(path, [json.dumps({"source": a, "target": b}) for a, b in rows]))


def recipe_for(folder, task="seq2seq", **data):
    recipe = {k: x for k, x in TOY_RECIPES[task](folder).items() if not k.startswith("data.")}
    recipe |= {"train.steps": 2, "valid.max_examples": None, "valid.metric": "loss"}
    return recipe | {f"data.{key}": value for key, value in data.items()}


def stages_of(recipe):
    """The data of each stage, without the cost of building a model."""
    request = read_request(from_mapping(recipe))
    return build_data(resolve_recipe(request, request.out.with_name("cache"), None)).stage_runs


def rows_of(examples):
    return [row.cells for row in examples.store.corpus]


def valid_rows(stage):
    return [row for examples, _ in stage.valid.values() for row in rows_of(examples)]


def lines_of(rows):
    return [line for cells in rows for line in cells[0].splitlines() if line]
