import json
import os
import pty
import re
import subprocess
import sys
import tempfile
from pathlib import Path

import pytest
from support import COMMAND, number_pairs, rows, run_forked, snapshot, write_lines, write_pairs

import seqmill
from seqmill.decode.text import one_line

# Short numbers all occur in training, and `evaluate` leaves those out.
UNSEEN = [pair for pair in number_pairs(99, 6) if pair[0].count(" ") > 5][:20]
PAIRS = [*UNSEEN, ("", "leer"), ("five\u2028six one one two nine", "fünf sechs 汉")]


@pytest.fixture
def files(tmp_path):
    return list(write_pairs(tmp_path, "test", PAIRS).values())


def test_the_printed_scores_are_those_of_the_sacrebleu_command(trained, files, tmp_path, cli):
    output = tmp_path / "output"
    options = ["--input", files[0], "--reference", files[1], "--output", output]
    result = cli("generate", trained["out"], *options)
    assert (result.status, result.out) == (0, "")
    expected = seqmill.load(trained["out"]).generate(source for source, _ in PAIRS)
    assert output.read_bytes().decode() == "".join(f"{one_line(line)}\n" for line in expected)

    command = [sys.executable, "-m", "sacrebleu", files[1], "-i", output, "-m", "bleu", "chrf"]
    printed = subprocess.run([*command, "-w", "2"], capture_output=True, check=True).stdout
    for metric in json.loads(printed):
        assert f"{metric['name'][:4]} {metric['score']:.2f}  {metric['signature']}" in result.err


def test_nbest_as_text_and_as_json_lines(trained, files, cli):
    arguments = ["generate", trained["out"], "--input", files[0], "--nbest", 2]
    text = cli(*arguments).out.splitlines()
    records = [json.loads(line) for line in cli(*arguments, "--format", "jsonl").out.splitlines()]
    assert len(text) == 2 * len(records) == 2 * len(PAIRS)
    for number, record in enumerate(records):
        assert (record["line"], record["source"]) == (number + 1, PAIRS[number][0])
        texts = [one_line(item["text"]) for item in record["hypotheses"]] or ["", ""]
        assert texts == text[2 * number : 2 * number + 2]


def test_a_pipe_is_answered_line_by_line_in_utf8_whatever_the_locale(trained, monkeypatch):
    monkeypatch.setenv("PYTHONIOENCODING", "ascii")
    lines = ["five five", "", "one"]
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE, "bufsize": 0}
    with subprocess.Popen([*COMMAND, "generate", trained["out"]], **pipes) as child:
        for line, expected in zip(lines, seqmill.load(trained["out"]).generate(lines), strict=True):
            child.stdin.write(f"{line}\n".encode())
            assert child.stdout.readline().decode() == f"{expected}\n"
    assert child.returncode == 0


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ("--input nowhere --output old", "cannot read nowhere"),
        ("--input empty --output old", "empty is empty"),
        ("--input latin --output old", "latin:2: .*--encoding=cp1252"),
        ("--input good --reference old --output new", "good has 2 lines but old has 1 line"),
        ("--input good --output good", "is also an input"),
        ("--input good --reference nowhere --output old", "cannot read nowhere"),
        ("--input good --output no/folder", "cannot write no/folder"),
        ("--input good --output .", "cannot write"),
        ("--input good --output old --beam 0", "--beam should be"),
        ("--input good --output old --encoding klingon", "--encoding=klingon"),
    ],
)
def test_bad_input_overwrites_nothing(trained, tmp_path, monkeypatch, cli, options, message):
    monkeypatch.chdir(tmp_path)
    for name, lines in {"good": ["one", "two"], "old": ["mine"], "empty": []}.items():
        write_lines(tmp_path / name, lines)
    (tmp_path / "latin").write_bytes(b"one\nf\xfcnf\n")
    before = snapshot(tmp_path)
    result = cli("generate", trained["out"], *options.split())
    assert (result.status, result.out) == (2, "")
    assert re.fullmatch(f"error: .*{message}.*\n", result.err)
    assert snapshot(tmp_path) == before


def test_evaluate_repeats_the_best_validation(trained, cli):
    metrics = json.loads(cli("evaluate", trained["out"]).out)
    best = max(reversed(rows(trained["out"], "valid")), key=lambda row: row["chrf"])
    assert metrics == {name: best[name] for name in ("loss", "nll", "perplexity", "bleu", "chrf")}


def test_evaluate_on_other_data_agrees_with_generate(trained, files, cli):
    other = [f"data.valid.source={files[0]}", f"data.valid.target={files[1]}", "valid.beam=5"]
    metrics = json.loads(cli("evaluate", f"{trained['out']}/model", *other).out)
    summary = cli("generate", trained["out"], "--input", files[0], "--reference", files[1]).err
    assert f"BLEU {metrics['bleu']:.2f}" in summary


@pytest.mark.parametrize(
    ("folder", "word", "message"),
    [
        ("model", "valid.beam=2", "data.valid is missing"),
        ("", "optim.lr=1", "optim.lr has no effect"),
        ("", "data.valid.source=x", "data.valid.target is missing"),
    ],
)
def test_evaluate_refuses_what_it_cannot_use(trained, cli, folder, word, message):
    result = cli("evaluate", f"{trained['out']}/{folder}", word)
    assert result.status == 2 and message in result.err


@pytest.mark.parametrize("parent", [None, "/dev/shm"])
def test_an_output_file_is_replaced_and_keeps_its_permissions(trained, cli, tmp_path, parent):
    if parent and not os.access(parent, os.W_OK):
        pytest.skip(f"needs {parent}")
    source = write_lines(tmp_path / "in", ["one", "two"])
    with tempfile.NamedTemporaryFile(dir=parent) as file:
        output = write_lines(Path(file.name), ["old"])
        assert cli("generate", trained["out"], "--input", source, "--output", output).status == 0
        assert len(output.read_text().splitlines()) == 2 and output.stat().st_mode & 0o777 == 0o600


def test_shards_together_are_the_whole(trained, files, cli):
    command = ["generate", trained["out"], "--input", files[0], "--reference", files[1]]
    command += ["--format", "jsonl", "--sample", "--temperature", 2]

    def outputs(*more):
        records = map(json.loads, cli(*command, *more).out.splitlines())
        return [(x["line"], x["reference"], [h["text"] for h in x["hypotheses"]]) for x in records]

    shards = [outputs("--shard", f"{number}/3") for number in (1, 2, 3)]
    assert shards == [outputs()[start::3] for start in range(3)]
    assert cli(*command, "--shard", "30/30").status == 0


def test_fairseqs_format_has_an_h_line_for_every_input(trained, files, cli):
    lines = cli("generate", trained["out"], "--input", files[0], "--format", "fairseq").out
    texts = [line.split("\t")[2] for line in lines.splitlines() if line.startswith("D-")]
    assert texts == cli("generate", trained["out"], "--input", files[0]).out.splitlines()
    assert len(lines.splitlines()) == 4 * len(PAIRS)


def test_quiet_prints_the_summary_alone_and_rouge_is_the_librarys(trained, files, cli):
    from rouge_score.rouge_scorer import RougeScorer

    options = ["--input", files[0], "--reference", files[1], "--quiet", "--metric", "rouge"]
    result = cli("generate", trained["out"], *options, "--language", "en")
    outputs = seqmill.load(trained["out"]).generate(source for source, _ in PAIRS)
    scorer = RougeScorer(["rougeL"], use_stemmer=True)
    scores = [
        scorer.score(b, a)["rougeL"].fmeasure for a, (_, b) in zip(outputs, PAIRS, strict=True)
    ]
    assert not result.out and "tokens/s" in result.err and "BLEU" not in result.err
    assert f"ROUGE-L {100 * sum(scores) / len(scores):.2f}" in result.err


def test_scores_means_are_over_tokens_and_agree_with_evaluate(trained, files, cli):
    result = cli("score", trained["out"], "--input", files[0], "--reference", files[1])
    records = [json.loads(line) for line in result.out.splitlines()]
    assert [record["text"] for record in records] == [target for _, target in PAIRS]
    other = [f"data.valid.source={files[0]}", f"data.valid.target={files[1]}"]
    nll = json.loads(cli("evaluate", trained["out"], *other).out)["nll"]
    # The summary has four decimals, whatever the size of the figure.
    assert float(re.search(r"log-probability (\S+)", result.err)[1]) == pytest.approx(
        -nll, abs=2e-4
    )
    sizes = [len(record["log_probs"]) for record in records]
    rank = sum(n * record["rank"] for n, record in zip(sizes, records, strict=True)) / sum(sizes)
    assert f"rank {rank:.4f}" in result.err


@pytest.mark.parametrize("count", [1, 30])
def test_a_pipe_of_another_length_than_the_references_is_an_error(trained, files, count):
    result = run_forked("score", trained["out"], "--reference", files[1], input=b"one\n" * count)
    assert result.returncode == 2
    assert re.search(f"stdin has {count} lines? but .* has 22 lines", result.stderr.decode())


def test_a_terminal_gets_a_prompt_and_an_answer_for_each_line(trained):
    keyboard, terminal = pty.openpty()
    os.write(keyboard, b"one two\nsix\n\x04")
    result = run_forked("generate", trained["out"], stdin=terminal, text=True)
    os.close(keyboard), os.close(terminal)
    assert result.stdout.splitlines() == seqmill.load(trained["out"]).generate(["one two", "six"])
    assert result.returncode == 0 and result.stderr.count("> ") == 3
