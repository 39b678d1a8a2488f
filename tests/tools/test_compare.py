import gzip
import json
import random
import re
import subprocess
import sys
import unicodedata
from html.parser import HTMLParser

import numpy as np
import pytest
import sacrebleu
from hypothesis import given
from hypothesis import strategies as st
from sacrebleu.significance import PairedTest
from support import ENGLISH, GERMAN, text_scores, write_lines

import seqmill
from seqmill.metrics.significance import bootstrap_means
from seqmill.metrics.text import Rouge
from seqmill.tools.compare.differences import mark_differences, tokens_of

CHINESE = "我们 今天 学校 喜欢 朋友 天气 时候 工作 问题 世界".split()  # noqa: SIM905
THAI = "ผม ชอบ กิน ข้าว น้ำ บ้าน แมว หมา รถ เรียน".split()  # noqa: SIM905
ARABIC = "كتاب بيت مدرسة قلم شمس قمر بحر جبل ولد بنت".split()  # noqa: SIM905


def corpus(words=GERMAN, space=" ", noise=(0, 0.3, 0.25), lines=40):
    """The same sentences several times, each with a share of its words replaced."""
    draw = random.Random(1)
    clean = [draw.choices(words, k=draw.randint(3, 9)) for _ in range(lines)]
    return [
        [space.join(draw.choice(words) if draw.random() < share else x for x in y) for y in clean]
        for share in noise
    ]


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.fixture
def few_resamples(monkeypatch):
    monkeypatch.setattr("seqmill.metrics.significance.RESAMPLES", 40)


def write(tmp_path, **files):
    for name, lines in files.items():
        write_lines(tmp_path / name, lines)


@pytest.mark.parametrize(
    ("words", "space", "ours", "theirs"),
    [
        (GERMAN, " ", "bleu chrf ter", "-m bleu chrf ter"),
        (GERMAN, " ", "chrf++", "-m chrf --chrf-word-order 2"),
        (CHINESE, "", "bleu ter", "-m bleu ter -tok zh --ter-normalized --ter-asian-support"),
    ],
)
def test_all_figures_are_those_of_sacrebleus_command(
    words, space, ours, theirs, tmp_path, cli, monkeypatch
):
    r1, r2, a, b = corpus(words, space, (0, 0.2, 0.3, 0.25))
    a[3] = r2[5] = ""
    write(tmp_path, r1=r1, r2=r2, a=a, b=b)
    monkeypatch.setenv("SACREBLEU_SEED", "none")
    metrics = [f"--metric={name}" for name in ours.split()]
    result = cli("compare", "a", "b", "--reference=r1", "--reference=r2", "--format=json", *metrics)
    found = json.loads(result.out)

    monkeypatch.delenv("SACREBLEU_SEED")
    command = f"-m sacrebleu r1 r2 -i a b --paired-bs -q -f latex -w 4 {theirs}"
    said = subprocess.check_output([sys.executable, *command.split()], text=True)
    expected = re.findall(r"([\d.]+) \([\d.]+ ± ([\d.]+)\)(?: \(p = ([\d.]+))?", said)
    assert expected == [
        tuple("" if x is None else f"{x:.4f}" for x in (s[name], s["ci"][name], s["p"][name]))
        for s in found["systems"]
        for name in ours.split()
    ]
    assert all(signature in said for signature in found["signatures"].values())


def test_the_bootstrap_of_a_mean_agrees_with_sacrebleus_within_sampling_error():
    """With references of one length, TER is a mean over the lines."""
    draws = np.random.default_rng(0)
    errors = np.stack([draws.binomial(4, share, 150) for share in (0.3, 0.32, 0.35, 0.5)], 1)
    systems = [("", [" ".join("wxyz"[:n] + "abcd"[n:]) for n in column]) for column in errors.T]
    test = PairedTest(systems, {"": sacrebleu.TER()}, [["a b c d"] * 150], test_type="bs")
    for ours, theirs in zip(bootstrap_means(25.0 * errors), test()[1]["TER"], strict=True):
        assert ours.score == pytest.approx(theirs.score)
        assert ours.ci == pytest.approx(theirs.ci, rel=0.15)
        assert ours.p == pytest.approx(theirs.p_value, abs=0.05)


@pytest.mark.parametrize(
    ("words", "space", "language", "change"),
    [
        (ENGLISH, " ", None, lambda text: text.replace("e", "@@ e")),
        (GERMAN, " ", None, lambda text: unicodedata.normalize("NFD", text)),
        (THAI, "", None, str),
        (CHINESE, "", "ja", str),
    ],
)
def test_scores_are_those_of_generate_and_validation(words, space, language, change, few_resamples):
    first, second, outputs = ([change(x) for x in y] for y in corpus(words, space))
    references = [
        [x, y] if n % 2 else [x] for n, (x, y) in enumerate(zip(first, second, strict=True))
    ]
    rouge = Rouge(language)
    rouge.add(outputs, references)
    found = seqmill.compare(
        [outputs], references, metrics=["bleu", "chrf", "rouge"], language=language
    )
    expected = text_scores(outputs, references, language) | rouge.result()
    assert found.systems[0].scores == pytest.approx(expected)
    assert all("nrefs:var" in signature for signature in found.signatures.values())


def test_ter_counts_characters_in_thai(few_resamples):
    found = seqmill.compare([["แมวกินปลา"]], ["แมวกินปลู"], metrics="ter")
    assert found.systems[0].scores["ter"] == pytest.approx(100 / 9)
    assert "pretok:char" in found.signatures["ter"]


def test_identical_outputs_are_called_identical(tmp_path, cli):
    reference, a, b = corpus(noise=(0, 0.5, 0.1))
    write(tmp_path, r=reference, a=a, b=b, c=b, upper=[line.upper() for line in a])
    arguments = ["compare", "a", "b", "a", "c", "upper", "--reference=r", "--metric=ter"]
    systems = json.loads(cli(*arguments, "--format=json").out)["systems"]
    assert [(x["name"], x["identical_to"], x["p"]["ter"]) for x in systems] == [
        ("a", None, None),
        ("b", None, 1 / 1001),
        ("a (2)", "a", 1),
        ("c", "b", 1 / 1001),
        ("upper", None, 1),  # TER ignores case.
    ]
    said = cli(*arguments).out
    verdicts = [re.split("  +", line)[-1] for line in said.splitlines()[2:6]]
    assert verdicts == ["better", "identical", "better", "could be chance"]
    assert "The outputs of c are identical to those of b." in said


def test_a_handful_of_lines_gives_no_verdict():
    said = str(seqmill.compare([["a b c d"], ["a b c e"]], ["a b c d"]))
    assert "too few lines" in said and "  worse" not in said


def test_however_the_files_were_saved_the_result_is_the_lists(tmp_path, few_resamples):
    reference, a, b = corpus()
    a[0] = a[-1] = b[7] = ""
    expected = seqmill.compare({"a": a, "b": iter(b)}, reference)
    (tmp_path / "a.gz").write_bytes(gzip.compress("\r\n".join([*a, ""]).encode("utf-16")))
    (tmp_path / "a.de").write_bytes("\r".join([*a, ""]).encode("cp1252"))
    rows = [{"hypotheses": [{"text": x}] if x else [], "finish_reason": "stop"} for x in b]
    write_lines(tmp_path / "b.jsonl", map(json.dumps, rows))
    table = ["id;mt", *(f"{n};{x}" for n, x in enumerate(b))]
    (tmp_path / "b.csv").write_text("\n".join(table), "cp1252")
    write_lines(tmp_path / "r.jsonl", (json.dumps({"translation": {"de": x}}) for x in reference))
    write_lines(tmp_path / "r", ["source\ttarget", *(f"x\t{x}" for x in reference)])
    for outputs, references, options in (
        (("a.gz", "b.jsonl"), "r.jsonl", {"reference_column": "translation.de"}),
        (("a.de", "b.csv"), reference, {"column": "mt", "encoding": "cp1252"}),
        ((a, b), tmp_path / "r", {"input_format": "tsv"}),
    ):
        assert (
            seqmill.compare(dict(zip("ab", outputs, strict=True)), references, **options)
            == expected
        )


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("a short --reference r", "short has 1 line but r has 2 lines"),
        ("a --reference r --reference short", "short has 1 line but r has 2 lines"),
        ("a empty --reference r", "empty is empty"),
        ("a --reference blank", "blank has no text"),
        ("a missing --reference r", "cannot read missing"),
        ("a --reference r.jsonl", "choose with --reference-column"),
        ("a --reference r --reference-column de", "--reference-column is for a table"),
        ("a --reference r --metric meteor", "should be one of bleu, chrf, chrf++, ter, rouge"),
        ("a --reference r --language en-de", "--language en-de: should be the code"),
        ("a --reference r --html a", "name an .html file"),
        ("a.html --reference r --html a.html", "is also an input"),
    ],
)
def test_bad_input_gets_one_message(arguments, message, tmp_path, cli):
    files = {"a": "x\ny\n", "a.html": "x\ny\n", "r": "x\nz\n", "short": "x\n", "empty": ""}
    files |= {"blank": "\n \n", "r.jsonl": '{"de": "x"}\n{"de": "y"}\n'}
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    result = cli("compare", *arguments.split())
    assert (result.status, result.out) == (2, "") and message in result.err
    assert {path.name: path.read_text() for path in tmp_path.iterdir()} == files


@pytest.mark.parametrize(
    ("outputs", "reference", "message"),
    [
        ([["a", None]], ["a", "b"], "system 1: item 1 should be text, not None"),
        (["a b", "c d"], ["a", "b"], "each system is a file or a list of its lines"),
        ([["a", "b"]], [["a", "b"]], "each further set of references is an argument of its own"),
        ([], ["a"], "at least one output"),
    ],
)
def test_a_programs_mistake_is_named(outputs, reference, message):
    with pytest.raises(seqmill.InputError, match=message):
        seqmill.compare(outputs, reference)


def test_pandas_columns_are_systems_and_must_have_one_order(few_resamples):
    import pandas as pd

    frame = pd.DataFrame({"a": ["x y", "z"], "b": ["x", "z w"], "r": ["x y", "z w"]})
    lists = frame.to_dict("list")
    expected = seqmill.compare({"a": lists["a"], "b": lists["b"]}, lists["r"])
    assert seqmill.compare(frame[["a", "b"]], frame.r) == expected
    with pytest.raises(seqmill.InputError, match="one index in two orders"):
        seqmill.compare({"a": frame.a[::-1]}, frame.r)


def test_too_many_lines_for_memory_are_refused(monkeypatch):
    monkeypatch.setattr("seqmill.tools.compare.command.process_bytes", lambda: 1e9)
    with pytest.raises(seqmill.InputError, match=r"10,000 lines needs about 1\.6 GB"):
        seqmill.compare([["a"] * 10_000], ["a"] * 10_000)


class Elements(HTMLParser):
    """Each element of a page, as its tag, its attributes and all the text within it."""

    def __init__(self, path):
        super().__init__()
        self.all, self._open = [], []
        self.feed(path.read_text("utf-8"))

    def handle_starttag(self, tag, attributes):
        self.all.append({"tag": tag, "text": "", **dict(attributes)})
        if tag not in ("meta", "br"):
            self._open.append(self.all[-1])

    def handle_endtag(self, tag):
        assert self._open.pop()["tag"] == tag

    def handle_data(self, text):
        for element in self._open:
            element["text"] += text

    def texts(self, **wanted):
        return [x["text"] for x in self.all if wanted.items() <= x.items()]


@pytest.mark.parametrize(
    ("words", "space", "direction"), [(ARABIC, " ", "rtl"), (CHINESE, "", "ltr")]
)
def test_the_page_shows_the_largest_differences_as_text(
    words, space, direction, tmp_path, few_resamples
):
    (reference,) = corpus(words, space, [0])
    reference[4] = space.join(words[:4])
    reference[9] = space.join(words)
    hostile = "<script>alert(1)</script>\u202e"
    a, b = list(reference), list(reference)
    a[4] = space.join([*words[:2], words[8], words[3]])
    a[9] = space.join(words[1:])
    b[20] = hostile
    for folder, lines in (("x", a), ("<y>", b)):
        (tmp_path / folder).mkdir()
        write_lines(tmp_path / folder / "out", lines)
    seqmill.compare([tmp_path / "x/out", tmp_path / "<y>/out"], reference, html="page.html")

    page = Elements(tmp_path / "page.html")
    escaped = hostile.replace("\u202e", "\\u202e")
    assert page.texts(**{"class": "first"}, dir=direction) == [a[4], a[9], a[20]]
    assert page.texts(**{"class": "other"}, dir=direction) == [b[4], b[9], escaped]
    assert page.texts(tag="mark") == [words[8], words[2], words[0], a[20], escaped]
    assert set(page.texts(tag="bdi")) == {"x/out", "<y>/out"}
    assert not [x for x in page.all if x["tag"] == "script" or {"src", "href"} & x.keys()]
    assert str(tmp_path) not in (tmp_path / "page.html").read_text("utf-8")


def test_the_page_scores_each_length_as_a_test_set_of_its_own(tmp_path, few_resamples):
    reference, a, b = corpus(lines=100)
    seqmill.compare([a, b, a], reference, metrics="bleu", html="page.html")
    cells = [x.strip() for x in Elements(tmp_path / "page.html").texts(tag="td")[3:]]
    rows = [cells[start : start + 5] for start in range(0, len(cells), 5)]
    seen = 0
    for words, count, *figures in rows:
        ends = [int(x) for x in words.split("–")]
        lines = [n for n, x in enumerate(reference) if ends[0] <= len(x.split()) <= ends[-1]]
        scores = [
            sacrebleu.corpus_bleu([x[n] for n in lines], [[reference[n] for n in lines]]).score
            for x in (a, b, a)
        ]
        assert (int(count), figures) == (len(lines), [f"{score:.2f}" for score in scores])
        seen += len(lines)
    assert seen == 100 and len(rows) > 3


TEXTS = st.text("ab' .\n\u0301\u200cकि我们ไม่😀", max_size=12)


@given(TEXTS, TEXTS, st.booleans())
def test_marking_keeps_each_text_and_leaves_unmarked_only_what_is_shared(a, b, by_dictionary):
    marked = mark_differences(tokens_of(a, by_dictionary), tokens_of(b, by_dictionary))
    assert ["".join(text for text, _ in pieces) for pieces in marked] == [a, b]
    left, right = ("".join(text for text, differs in x if not differs).split() for x in marked)
    assert "".join(left) == "".join(right)


def test_a_word_is_never_cut_at_a_vowel_sign_or_a_joiner():
    assert tokens_of("किताब می\u200cروم don't.", False)[::2] == ["किताब", "می\u200cروم", "don't"]


def test_the_command_never_imports_torch(tmp_path):
    write(tmp_path, a=["a b c"], r=["a b d"])
    command = "-X importtime -m seqmill compare a a --reference r --html page.html"
    result = subprocess.run([sys.executable, *command.split()], capture_output=True, text=True)
    assert "identical" in result.stdout and not re.search(r"\| +torch$", result.stderr, re.M)
