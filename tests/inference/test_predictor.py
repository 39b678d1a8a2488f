"""The predictor of a loaded model: its options, its finish reasons, and its errors for one line."""

import json
import subprocess
import sys
from pathlib import Path

import numpy as np
import pytest
import torch
from support import write_lines

import seqmill
from seqmill.core.pooling import EmbeddingOptions
from seqmill.core.predictor import Predictor
from seqmill.core.results import Embedded, Prompt
from seqmill.data.tokenizers.learning import learn_tokenizer
from seqmill.decode.options import GenerationOptions
from seqmill.inference.loading import load_model
from seqmill.utils.hardware import Hardware

STORED = Path(__file__).parents[1] / "stored/format-1"
USES = {
    "seq2seq": {"generate", "score"},
    "causal_lm": {"generate", "score"},
    "bert": {"generate", "embed"},
    "rerank": {"embed", "rerank"},
    "songnet": {"generate", "score"},
    "elmo": {"embed"},
    "maskgan": {"generate"},
    "mask_predict": {"generate"},
}


def stored_model(task):
    return STORED / task / "run"


@pytest.mark.parametrize("task", USES)
def test_a_model_does_what_its_task_can_and_refuses_the_rest(task):
    model = seqmill.load(stored_model(task))
    calls = {
        "generate": lambda: model.generate(["one [MASK]." if task != "songnet" else "_ _."]),
        "score": lambda: model.score(["one two."], ["eins"] if task == "seq2seq" else None),
        "embed": lambda: model.embed(["one two."]),
        "rerank": lambda: model.rerank("one", ["eins"]),
    }
    for use, call in calls.items():
        if use in USES[task]:
            assert len(call()) == 1
        else:
            with pytest.raises(seqmill.InputError, match=f"it can .*{min(USES[task])}"):
                call()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"sample": "false"}, "sample should be a valid boolean, not 'false'"),
        ({"beam": "5"}, "beam should be a valid integer"),
        ({"beam": True}, "beam should be a valid integer"),
        ({"temperature": float("nan")}, "temperature should be"),
        ({"unknown_penalty": float("nan")}, "unknown_penalty should be"),
        ({"dictionary": {"a": 1}, "replace_unknown": True}, "dictionary should be"),
    ],
)
def test_a_value_of_the_wrong_kind_is_refused(options, message):
    with pytest.raises(seqmill.InputError, match=message):
        GenerationOptions.checked(options)


def test_numpys_numbers_are_taken_as_pythons():
    numpy = {"beam": np.int64(3), "temperature": np.float32(0.5), "sample": np.True_}
    assert GenerationOptions.checked(numpy) == GenerationOptions(
        beam=3, temperature=0.5, sample=True
    )


@pytest.mark.parametrize("task", ["seq2seq", "causal_lm", "songnet"])
@pytest.mark.parametrize("option", [{"rhyme": True}, {"passes": 3}, {"sample": True}, {"beam": 2}])
def test_scoring_refuses_the_options_of_a_search(task, option):
    with pytest.raises(seqmill.InputError, match=f"{next(iter(option))} is not for scoring"):
        seqmill.load(stored_model(task)).score(["one."], ["eins."], **option)


def test_each_line_says_why_it_finished(trained, tmp_path, cli):
    lines = ["one", "", "one two three four five six"]
    predictor = load_model([trained["out"]]).predictor
    prompts = [Prompt(number, line) for number, line in enumerate(lines, 1)]
    results = predictor.generate(prompts, GenerationOptions(max_length=3))
    assert [result.finish_reason for result in results] == ["stop", "blank", "length"]

    source = write_lines(tmp_path / "source", lines)
    shown = cli("generate", trained["out"], "--input", source, "--max-length=3", "--format=jsonl")
    records = [json.loads(line) for line in shown.out.splitlines()]
    assert [record["finish_reason"] for record in records] == ["stop", "blank", "length"]
    assert shown.status == 0 and "1 line reached the length limit" in shown.err


@pytest.mark.parametrize("output_format", ["text", "jsonl"])
def test_a_bad_line_fails_alone_and_in_place(tmp_path, cli, output_format):
    good, model = ["_ _ one.", "two _."], stored_model("songnet")
    source = write_lines(tmp_path / "templates", [good[0], "_ " * 99 + ".", good[1]])
    output = tmp_path / "poems"
    shown = cli("generate", model, "--input", source, "--output", output, "--format", output_format)
    assert shown.status == 2 and f"error: {source}:2: " in shown.err
    texts = output.read_text("utf-8").splitlines()
    if output_format == "jsonl":
        records = [json.loads(line) for line in texts]
        assert records[1]["finish_reason"] == "error" and "limit" in records[1]["error"]
        texts = [
            record["hypotheses"][0]["text"] if record["hypotheses"] else "" for record in records
        ]
    first, last = seqmill.load(model).generate(good)
    assert texts == [first, "", last]
    with pytest.raises(seqmill.InputError, match=r"line 2: .*limit"):
        seqmill.load(model).generate(source.read_text("utf-8").splitlines())


def test_a_failed_line_has_the_worst_score_in_fairseqs_format(tmp_path, cli):
    source = write_lines(tmp_path / "templates", ["_ " * 99 + ".", "two _."])
    shown = cli("generate", stored_model("songnet"), "--input", source, "--format", "fairseq")
    scores = [float(x.split("\t")[1]) for x in shown.out.splitlines() if x.startswith("H-")]
    assert shown.status == 2 and scores[0] == -np.inf < scores[1]


def test_using_a_model_imports_neither_the_trainer_nor_another_task():
    program = (
        f"import sys, seqmill; seqmill.load({str(stored_model('causal_lm'))!r}).generate(['one']);"
        "print(*sys.modules)"
    )
    imported = subprocess.check_output([sys.executable, "-c", program], text=True).split()
    unwanted = ("training", "parallel", "optim", "interop", "tasks.encoder", "tasks.seq2seq")
    assert "seqmill.tasks.causal_lm.task" in imported
    assert not [
        name for name in imported if name.startswith(tuple(f"seqmill.{x}" for x in unwanted))
    ]


def test_vectors_that_were_not_pooled_are_refused():
    class Unpooled(Predictor):
        def embed_block(self, prompts, options, state):
            return [Embedded(["a", "b"], np.zeros((2, 4), np.float32)) for _ in prompts]

    predictor = Unpooled([torch.nn.Identity()], learn_tokenizer([], 260), Hardware.choose("cpu"))
    prompts = [Prompt(1, "a b")]
    assert predictor.embed(prompts, EmbeddingOptions("none"))[0].finish_reason == "stop"
    with pytest.raises(TypeError, match=r"Unpooled\.embed_block gave vectors of shape \(2, 4\)"):
        predictor.embed(prompts, EmbeddingOptions("mean"))


def test_a_blank_line_with_nothing_to_score_says_so():
    predictor = load_model([stored_model("songnet")]).predictor
    results = predictor.score([Prompt(1, ""), Prompt(2, "one.")], GenerationOptions())
    assert [result.finish_reason for result in results] == ["blank", "stop"]
