"""`seqmill clean`, on made-up languages whose every fault is known."""

import importlib
import json
import random
import re
import sys
from collections import Counter
from functools import cache
from pathlib import Path

import grimp
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st
from support import ONE_UPDATE, write_pairs

import seqmill
from seqmill.data.references import PairCorpus
from seqmill.data.tables.columns import ReadOptions
from seqmill.tools.clean import sample, sorting
from seqmill.tools.clean.judge import settle_doubts
from seqmill.tools.clean.result import REASONS

BENCHMARKS = Path(__file__).parents[2] / "benchmarks"
# Each language has the sounds that begin and end its syllables, and what parts its words.
LANGUAGES = {
    "open": ("k m n t b l w", "a i u", " "),
    "closed": ("st br g d sch f", "en or ich al ung", " "),
    "third": ("qu v p r z y", "eau oi é ie", " "),
    "unspaced": (" ".join(map(chr, range(0x4E00, 0x4E40))), "", ""),
}


@cache
def vocabulary(language):
    starts, ends, _ = LANGUAGES[language]
    draws, words = random.Random(language), {}
    while len(words) < 150:
        syllables = [draws.choice(starts.split()) + draws.choice(ends.split(" ")) for _ in "abc"]
        words["".join(syllables[: draws.randint(2, 3)])] = None
    return list(words)


def sentence(meaning, language):
    text = LANGUAGES[language][2].join(vocabulary(language)[word] for word in meaning)
    return text.capitalize() + ("." if LANGUAGES[language][2] else "。")


def meanings(count, seed, lengths=(6, 16)):
    draws, weights = random.Random(seed), [1 / (rank + 5) for rank in range(150)]
    return [draws.choices(range(150), weights, k=draws.randint(*lengths)) for _ in range(count)]


def corpus(count, seed=1, target="closed", **options):
    return [(sentence(x, "open"), sentence(x, target)) for x in meanings(count, seed, **options)]


def spoilt(count, target="closed"):
    """Return pairs of which every sixth has one of the faults in turn, and each one's fault."""
    pairs, faults = corpus(count, target=target), [""] * count
    for number, row in enumerate(range(5, count, 6)):
        source, text = pairs[row]
        faults[row] = REASONS[number % len(REASONS)]
        pairs[row] = {
            "empty": (source, " " if number % 2 else "-"),
            "copied": (source, source),
            "duplicate": (pairs[row - 3][0].upper(), pairs[row - 3][1]),
            "garbled": (source, (text + "é").encode().decode("cp1252", "replace")),
            "cut": (source, text[: len(text) // 3]),
            "misaligned": (source, pairs[row - 1][1]),
            "wrong-language": (source, sentence(meanings(count, 1)[row], "third")),
        }[faults[row]]
    return pairs, faults


def read(path):
    return [json.loads(line) for line in path.read_text("utf-8").split("\n")[:-1]]


def clean(folder, pairs):
    """Return the result, and the reason for each pair."""
    result = seqmill.clean({"out": folder}, data={"train": pairs})
    reasons = {row["line"]: row["reason"] for row in read(result.rejected_path)}
    return result, [reasons.get(line, "") for line in range(1, len(pairs) + 1)]


@pytest.mark.parametrize(("target", "most_sampled"), [("closed", 500), ("unspaced", 40_000)])
def test_each_fault_is_found_inside_and_outside_the_sample(
    target, most_sampled, tmp_path, monkeypatch
):
    monkeypatch.setattr(sample, "_MOST_PAIRS", most_sampled)
    pairs, faults = spoilt(840, target)
    result, reasons = clean(tmp_path / "a", pairs)
    outcomes = Counter(zip(faults, reasons, strict=True))
    assert outcomes["", ""] >= 0.98 * faults.count("")
    assert {fault: outcomes[fault, fault] for fault in REASONS if outcomes[fault, fault] < 17} == {}
    assert result.rejected == {reason: reasons.count(reason) for reason in REASONS}
    assert [tuple(row.values()) for row in read(result.path)] == [
        pair for pair, reason in zip(pairs, reasons, strict=True) if not reason
    ]
    if most_sampled < len(pairs):
        monkeypatch.setattr(sorting, "_ROWS_AT_ONCE", 101)
        assert clean(tmp_path / "b", pairs)[1] == reasons


@pytest.mark.parametrize("step", [20, 7])
def test_a_fault_is_found_even_if_it_is_common_and_the_only_one(step, tmp_path):
    pairs = corpus(1000)
    pairs[::step] = [(source, target[: len(target) // 2]) for source, target in pairs[::step]]
    _, reasons = clean(tmp_path, pairs)
    caught = sum(map(bool, reasons[::step]))
    assert caught >= 0.9 * len(pairs[::step]) and sum(map(bool, reasons)) - caught <= 20


def test_a_symbol_is_a_word_and_shared_identifiers_make_no_copy(tmp_path):
    code = "git log --no-merges --first-parent --since monday --format raw origin main"
    pairs = [
        ("Euro", "€"),
        ("Euro", "..."),
        (f"这条命令列出本周主分支上的所有提交 {code}", f"今週のコミットを一覧表示します {code}"),
        ("Nobody has translated this short line", "Nobody has translated this short line"),
    ]
    assert clean(tmp_path, pairs + corpus(100))[1][:4] == ["", "empty", "", "copied"]


def test_a_sound_pair_is_no_duplicate_of_a_copy_that_lost_its_spaces(tmp_path):
    pairs = [("a dog", "unchien"), ("a dog", "un chien"), (" A  dog", "un\xa0chien ")]
    assert clean(tmp_path, pairs)[1] == ["", "", "duplicate"]


def close_languages():
    """Most words are the same on both sides, so that many pairs are rightly copies."""
    return [
        (sentence(x, "open"), sentence([149 - n if n > 120 else n for n in x], "open"))
        for x in meanings(300, 2)
    ]


def summaries():
    return [
        (sentence(x, "open"), sentence(x[: 3 + n % 12], "open"))
        for n, x in enumerate(meanings(220, 3, lengths=(25, 45)))
    ]


def terms():
    """No word occurs twice, and some are the same in both languages."""
    sources = dict.fromkeys(sentence(x, "open").replace(" ", "") for x in meanings(300, 4, (2, 2)))
    targets = (sentence(x, "closed") for x in meanings(300, 5, (1, 3)))
    return [(x, next(targets) if n % 9 else x) for n, x in enumerate(sources)]


@pytest.mark.parametrize(
    ("make_pairs", "can_align"),
    [(lambda: corpus(300), True), (close_languages, True), (summaries, False), (terms, False)],
)
def test_a_sound_corpus_loses_next_to_nothing(make_pairs, can_align, tmp_path):
    pairs = make_pairs()
    result, _ = clean(tmp_path, pairs)
    assert result.kept >= 0.985 * len(pairs)
    assert ("no pair was taken for misaligned" in str(result)) != can_align


def test_a_lost_line_is_named_and_the_pairs_after_it_are_rejected(tmp_path):
    sources, targets = zip(*corpus(701), strict=True)
    result, reasons = clean(tmp_path, [*zip(sources, targets[:500] + targets[501:], strict=False)])
    assert abs(int(re.search(r"from about \S+ row (\d+)", result.notes[0])[1]) - 500) <= 3
    assert sum(map(bool, reasons[:500])) <= 5 and sum(map(bool, reasons[500:])) >= 190


def test_a_doubt_is_settled_by_a_run_of_misaligned_neighbours():
    wrong, doubt = "misaligned", "doubtful"
    reasons = [doubt, wrong, "", doubt, wrong, "cut", doubt, wrong, "", doubt]
    assert settle_doubts(reasons) == ["", wrong, "", wrong, wrong, "cut", wrong, wrong, "", ""]


def test_the_sample_is_bounded_and_the_same_in_any_order(monkeypatch):
    monkeypatch.setattr(sample, "_MOST_BYTES", 2000)
    keyed = [(random.Random(str(pair)).getrandbits(64), pair) for pair in corpus(200)] * 2
    chosen = []
    for order in (keyed, sorted(keyed), sorted(keyed, reverse=True)):
        pairs = sample.Sample()
        for number, (key, pair) in enumerate(order):
            if pairs.wants(key):
                pairs.add(key, number, pair)
        chosen.append(sorted(pairs.pairs().values()))
    assert chosen[0] == chosen[1] == chosen[2]
    assert 1700 < sum(len(source + target) for source, target in chosen[0]) <= 2000


TEXTS = st.text(st.characters(exclude_categories=["Cs"]) | st.sampled_from(' \n\r"\0\ufeff\u2028'))


@settings(max_examples=15)
@given(st.lists(st.tuples(TEXTS, TEXTS), min_size=1, max_size=8))
def test_every_pair_goes_unchanged_to_one_file(tmp_path_factory, pairs):
    pairs = [(source, target if target.strip() else "") for source, target in pairs]
    result, reasons = clean(tmp_path_factory.mktemp("any"), pairs)
    rejected = [(row["source"], row["target"]) for row in read(result.rejected_path)]
    assert rejected == [pair for pair, reason in zip(pairs, reasons, strict=True) if reason]
    if result.kept:
        columns = {"source": "source", "target": "target"}
        kept = [row.cells for row in PairCorpus("", [(result.path,)], columns, ReadOptions())]
        assert kept == [pair for pair, reason in zip(pairs, reasons, strict=True) if not reason]


def test_odd_texts_among_enough_pairs_to_learn_from_do_no_harm(tmp_path):
    odd = [("?", "!"), ("1", "1"), ("a", "b " * 50_000), (" " * 5000 + "a" + " " * 5000, "\0b")]
    pairs = corpus(250) + odd + [("🙂", "\u0301"), ("\ufdfa" * 900, "x")]
    result, reasons = clean(tmp_path, pairs)
    assert result.kept + sum(result.rejected.values()) == len(pairs)
    assert sum(map(bool, reasons[:250])) <= 3


TINY = [
    ("The dog runs home.", "Der Hund rennt heim."),
    ("Paris", "Paris"),
    ("", "Nichts \x1b[31m"),
    ("A cat sleeps on the sofa.", "A cat sleeps on the sofa."),
    ("the dog runs  home.", "Der Hund rennt heim."),
    ("The dog runs home.", "Der Hund läuft heim."),
    ("Men", "MÃ¤nner"),
    ("Women", "Ein ganz anderer und viel längerer Satz."),
]


def test_the_command_cleans_a_recipes_tiny_corpus_for_train(cli, recipe, tmp_path):
    recipe |= write_pairs(tmp_path, "train", TINY)
    (tmp_path / "recipe.yaml").write_text(json.dumps(recipe, default=str))
    assert "out is missing" in cli("clean", tmp_path / "recipe.yaml").err
    result = cli("clean", tmp_path / "recipe.yaml", f"out={tmp_path / 'cleaned'}")
    assert result.status == 0 and not Path(recipe["out"]).exists()
    assert "too little to learn from" in result.out and re.search(r"kept +4 +50.00%", result.out)
    assert "train.source:3\n    ''\n    'Nichts \\x1b[31m'" in result.out
    file = str(recipe["data.train.source"])
    assert read(tmp_path / "cleaned/rejected.jsonl") == [
        {"source": TINY[n - 1][0], "target": TINY[n - 1][1], "file": file, "line": n, "reason": x}
        for n, x in ((3, "empty"), (4, "copied"), (5, "duplicate"), (7, "garbled"))
    ]
    run = seqmill.train(recipe, {"data.train": tmp_path / "cleaned/kept.jsonl"} | ONE_UPDATE)
    assert json.loads((run.path / "statistics.json").read_text())["corpora"][0]["examples"] == 4


def test_each_corpus_of_a_list_keeps_a_file_and_each_reference_has_a_verdict(tmp_path):
    first = [{"en": "a", "de": ["x", "MÃ¤nner", "y"]}, {"en": "", "de": None}]
    keys = {"data.train.1.columns": {"source": "en", "target": "de"}, "data.train.1.name": "news"}
    tables = {"train.1": first, "train.2": [("a", "y"), ("b", "z")], "train.3": [("a", "y")]}
    result = seqmill.clean(keys | {"data.train.3.target_tag": "nl", "out": tmp_path}, data=tables)
    kept = [read(tmp_path / f"kept.{name}.jsonl") for name in ("news", 2, 3)]
    assert [[row["target"] for row in rows] for rows in kept] == [[["x", "y"]], ["z"], ["y"]]
    assert read(result.path) == [row for rows in kept for row in rows] and result.kept == 4
    assert [(x["file"], x["line"], x["reason"]) for x in read(result.rejected_path)] == [
        ("data['train.1']", 1, "garbled"),
        ("data['train.1']", 2, "empty"),
        ("data['train.2']", 1, "duplicate"),
    ]


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("out=new", "data.train is missing"),
        ("data.train=old/kept.jsonl out=old", "out=old exists already"),
        ("data.train=old/kept.jsonl out=old/kept.jsonl/new", "cannot be written"),
        ("data.train=old/kept.jsonl out=new task=bert", "clean is for the pairs"),
        ("data.train=old/kept.jsonl out=new data.colums.source=a", "did you mean"),
        ("data.train.1=old/kept.jsonl data.train.2=bad.jsonl out=new/er", "bad.jsonl:2: not valid"),
    ],
)
def test_bad_input_gives_one_message_and_changes_nothing(
    arguments, message, cli, tmp_path, monkeypatch
):
    monkeypatch.chdir(tmp_path)
    row = '{"source": "a", "target": "b"}\n'
    Path("old").mkdir()
    Path("old/kept.jsonl").write_text(row * 2)
    Path("bad.jsonl").write_text(row + "{\n")
    result = cli("clean", *arguments.split())
    assert result.status == 2 and message in result.err
    assert sorted(path.name for path in tmp_path.rglob("*")) == ["bad.jsonl", "kept.jsonl", "old"]
    assert Path("old/kept.jsonl").read_text() == row * 2


def test_a_file_that_changes_between_the_passes_is_refused(tmp_path, monkeypatch):
    files, judge = write_pairs(tmp_path, "train", TINY), sorting.Judge

    def change_and_judge(pairs):
        write_pairs(tmp_path, "train", TINY * 2)
        return judge(pairs)

    monkeypatch.setattr(sorting, "Judge", change_and_judge)
    with pytest.raises(seqmill.InputError, match="changed while it was being read"):
        seqmill.clean(files | {"out": tmp_path / "out"})
    assert not (tmp_path / "out").exists()


def test_it_does_without_torch():
    graph = grimp.build_graph("seqmill", include_external_packages=True, cache_dir=None)
    assert graph.chain_exists("seqmill.tools.check.command", "torch")
    assert not graph.find_shortest_chain("seqmill.tools.clean.command", "torch")


def test_the_benchmark_finds_the_faults_in_a_thousand_real_pairs(real_data, monkeypatch, capsys):
    monkeypatch.syspath_prepend(BENCHMARKS)
    benchmark = importlib.import_module("cleaning")
    monkeypatch.setitem(benchmark.CORPORA, "multi30k", ("en", "de", "multi30k/val"))
    monkeypatch.setattr(sys, "argv", ["cleaning.py", str(real_data), "--corpus", "multi30k"])
    benchmark.main()
    caught, lost = re.search(r"spoilt +(\S+)%.*\n +good +(\S+)%", capsys.readouterr().out).groups()
    assert float(caught) >= 90 and float(lost) < 3
