"""The manual's commands and Python, page by page and in order, on toy files."""

import io
import re
import shlex
import shutil
import sys
from pathlib import Path

import pytest
from saving import json_lines, saved
from support import (
    ENGLISH,
    GERMAN,
    TOY_RECIPES,
    counting_documents,
    hub_folder,
    number_pairs,
    retrieval_recipe,
    write_documents,
    write_lines,
)

import seqmill
from seqmill.recipe.sources import to_yaml

ROOT = Path(__file__).parents[1]
# The benchmarks' commands need hours, and the others are references or need a cluster.
OTHERS = ("benchmarks", "architecture", "commands", "keys", "formats", "scaling")
PAGES = [ROOT / "README.md", *(x for x in sorted(ROOT.glob("docs/*.md")) if x.stem not in OTHERS)]
# Each has tests of its own, which take longer or make its files.
ELSEWHERE = ("seqmill verify", "seqmill demo", ".npz")
SMALL = ["train.steps=1", "train.batch_tokens=64", "valid.max_examples=2", "log.tensorboard=false"]


def write_files(folder, page, trained, real_data):
    for split, count in (("train", 40), ("val", 4), ("valid", 4), ("test", 4), ("legal", 9)):
        pairs = number_pairs(count, count)
        for ending, lines in zip(("en", "de"), zip(*pairs, strict=True), strict=True):
            write_lines(folder / f"{split}.{ending}", lines)
        write_lines(folder / f"{split}.tsv", ["source\ttarget", *map("\t".join, pairs)])
        (folder / f"{split}.jsonl").write_bytes(json_lines(["source", "target"], pairs))
        write_documents(folder / f"{split}.txt", [x[:3] for x in counting_documents(count, 1)])
        rows = [x for pair in pairs for x in zip(pair, ("en", "de"), strict=True)]
        saved(folder, "plain.csv", ["text", "label"], rows).rename(folder / f"{split}.csv")
    for name in ("poems.txt", "sentences.txt", "shards/1", "books/1"):
        (folder / name).parent.mkdir(exist_ok=True)
        shutil.copy(folder / "train.txt", folder / name)
    shutil.copy(folder / "test.en", folder / "lines.txt")
    (ranking := folder / "ranking").mkdir()
    retrieval_recipe(ranking, queries=6)
    for name in ("queries.tsv", "new-queries.tsv", "test-queries.tsv", "docs.tsv", "qrels.txt"):
        shutil.copy(ranking / name.split("-")[-1].split(".")[0], folder / name)
    documents = (folder / "docs.tsv").read_text("utf-8")
    for english, german in zip(ENGLISH, GERMAN, strict=True):  # BM25 needs the queries' words.
        documents = documents.replace(german, english)
    (folder / "docs.tsv").write_text(documents, "utf-8")
    if page.stem == "songnet":
        poems = (real_data / "songci/train.txt").read_text("utf-8").splitlines()[:60]
        for name, count in (("train.txt", 60), ("valid.txt", 2), ("test.txt", 2)):
            write_lines(folder / name, poems[:count])
    for name, real in {
        "checkpoint_best.pt": "fairseq/checkpoint.pt",
        "weights.hdf5": "elmo/lm_weights.hdf5",
        "options.json": "elmo/options.json",
    }.items():
        (folder / name).symlink_to(real_data / real)
    (folder / "data-bin").mkdir()
    for file in (real_data / "fairseq/data-bin").iterdir():
        for name in {file.name, file.name.replace("valid.", "test.")}:
            (folder / "data-bin" / name).symlink_to(file)
    (folder / "examples").symlink_to(ROOT / "examples")
    own = {"task": "seq2seq", "data.train": "train.tsv", "out": "runs/recipe"}
    (folder / "recipe.yaml").write_text(to_yaml(own))
    if page.stem == "extending":
        seqmill.train(TOY_RECIPES["bert"](ranking), {"out": folder / "runs/bert"})
    elif page.stem != "README":
        for name in ("ende", "ende-2"):
            shutil.copytree(trained["out"], folder / "runs" / name)


def blocks_of(page):
    for kind, text in re.findall(
        r"^```(sh|python)\n(.*?)^```", page.read_text("utf-8"), re.M | re.S
    ):
        lines = [text] if kind == "python" else text.replace("\\\n", " ").splitlines()
        yield from (
            (kind, x) for x in lines if kind == "python" or re.search(r"(^|[|] )seqmill ", x)
        )


def run_command(line, cli, monkeypatch):
    words = shlex.split(line, comments=True)
    text, words = (words[1], words[4:]) if words[0] == "echo" else ("", words[1:])
    words = words[: words.index(">")] if ">" in words else words
    for name in re.findall(r"(?:init=|generate )((?!runs|models)[\w-]+/[\w.-]+)", line):
        hub_folder(name)
    words += SMALL * (words[0] in ("train", "check", "profile"))
    words += ["--updates=1"] * (words[0] == "profile")
    words = [
        "1" if before == "--last" else word
        for before, word in zip(["", *words], words, strict=False)
    ]
    monkeypatch.setattr(
        sys, "stdin", io.TextIOWrapper(io.BufferedReader(io.BytesIO(f"{text}\n".encode())))
    )
    result = cli(*words)
    assert result.status == 0, f"{line}\n{result.err}"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_what_a_page_says_to_type_works(page, trained, real_data, tmp_path, cli, monkeypatch):
    write_files(tmp_path, page, trained, real_data)
    monkeypatch.chdir(tmp_path)
    monkeypatch.syspath_prepend(ROOT / "examples")
    monkeypatch.setattr("seqmill.tools.check.command._MOST_UPDATES", 2)
    small, train = dict(word.split("=") for word in SMALL), seqmill.train
    monkeypatch.setattr(
        seqmill, "train", lambda x, more=None: train(x, (more or {}) | small), raising=False
    )
    blocks = [block for block in blocks_of(page) if not any(x in block[1] for x in ELSEWHERE)]
    assert blocks
    for kind, text in blocks:
        if kind == "python":
            exec(text, {})
        else:
            run_command(text, cli, monkeypatch)
