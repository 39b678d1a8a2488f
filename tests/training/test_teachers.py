"""`data.train.N.translate_with`: back-translation and distillation, through whole runs."""

import itertools
import json
import random
import re
import shutil
from itertools import chain
from pathlib import Path
from unittest.mock import MagicMock, Mock

import pytest
from groups import results, train_as
from stock import write_stock
from support import (
    assert_close_runs,
    assert_same_run,
    newest_checkpoint,
    number_pairs,
    toy_recipe,
    unseen_pairs,
    with_start,
    words,
    write_lines,
    write_rows,
)

import seqmill
from seqmill import InputError
from seqmill.recipe.sources import from_mapping, merged
from seqmill.tools.verify import _shorten_run
from seqmill.training.setup.prepare import prepare
from seqmill.training.setup.request import read_request
from seqmill.training.setup.teachers.direction import _is_spelt_like_other_side
from seqmill.training.setup.teachers.teacher import Translator

BLOCK = "seqmill.data.translated._BLOCK_LINES"
TAUGHT = number_pairs(3000, 1)  # The teacher learnt English to German from these.
REAL = TAUGHT[:40]
ENGLISH = [english for english, _ in unseen_pairs(30, 7, TAUGHT)]
SAMPLING = {"data.train.2.search.sample": True, "data.train.2.search.temperature": 1.3}


@pytest.fixture
def teacher(trained):
    return trained["out"]


@pytest.fixture
def student(trained, tmp_path, monkeypatch):
    """A run from German to English, which has English text back-translated in blocks of 8."""
    monkeypatch.setattr(BLOCK, 8)
    recipe = {key: x for key, x in toy_recipe(tmp_path).items() if not key.startswith("data.")}
    english, german = zip(*REAL, strict=True)
    return recipe | {
        "data.train.1.source": str(write_lines(tmp_path / "real.de", german)),
        "data.train.1.target": str(write_lines(tmp_path / "real.en", english)),
        "data.train.2.target": str(write_lines(tmp_path / "news.en", ENGLISH)),
        "data.train.2.translate_with": trained["out"],
        "data.valid.source": trained["data.valid.target"],
        "data.valid.target": trained["data.valid.source"],
        "valid.max_examples": 2,
        "train.steps": 2,
    }


@pytest.fixture
def translated(monkeypatch):
    """The blocks that teachers have been given, without the trials of their direction."""
    blocks, translate = [], Translator.translate

    def counting(self, texts):
        if isinstance(texts, list):
            blocks.append(texts)
        return translate(self, texts)

    monkeypatch.setattr(Translator, "translate", counting)
    return blocks


def prepared(recipe, overrides=None):
    request = read_request(merged(from_mapping(recipe), from_mapping(overrides or {})))
    return prepare(request, request.out.with_name("cache"), None)


def pairs_of(run, name="2"):
    corpus = run.stages.examples.store.corpus
    return [row.cells for row in corpus if row.part == corpus.starts[name]]


def identity(run):
    return json.loads((newest_checkpoint(run) / "checkpoint.json").read_text())["identity"]


def as_distillation(student):
    sides = {"source": "target", "target": "source"}
    return {re.sub("source|target", lambda x: sides[x[0]], key): x for key, x in student.items()}


def test_a_run_is_the_one_on_what_generate_writes(student, teacher, tmp_path):
    written = write_lines(tmp_path / "news.de", seqmill.load(teacher).generate(ENGLISH, beam=2))
    by_hand = student | {"data.train.2.source": written, "data.train.2.translate_with": None}
    for name, turned in (("back", dict), ("distilled", as_distillation)):
        searched = turned(student | {"data.train.2.search.beam": 2})
        first = seqmill.train(searched, {"out": tmp_path / name})
        second = seqmill.train(turned(by_hand), {"out": tmp_path / f"{name}-by-hand"})
        assert_same_run(first.path, second.path)
    assert seqmill.load(first.path).evaluate({})["chrf"] == pytest.approx(first.metrics["chrf"])


def test_the_cache_goes_by_the_weights_the_text_and_the_search(
    student, teacher, translated, tmp_path
):
    expected = pairs_of(prepared(student))
    assert [*chain(*translated)] == ENGLISH and len(expected) == len(ENGLISH)
    moved = shutil.copytree(Path(teacher, "model"), tmp_path / "moved")
    table = write_rows(tmp_path / "news.jsonl", [{"id": 1, "body": x} for x in ("", *ENGLISH)])
    as_table = {"path": table, "columns.target": "body", "target": None, "translate_with": moved}
    as_table = {f"data.train.2.{key}": value for key, value in as_table.items()}
    assert pairs_of(prepared(student, as_table | {"seed": 2})) == expected
    assert len(translated) == 4

    write_lines(tmp_path / "news.en", [*ENGLISH, "", "one one two two one"])
    blocks = tmp_path.glob("cache/translations/*/*/content")
    (damaged,) = (path for path in blocks if json.dumps(expected[0][0]) in path.read_text())
    damaged.write_text("{}")
    assert pairs_of(prepared(student))[:-1] == expected
    assert translated[4:] == [ENGLISH[:8], [*ENGLISH[24:], "one one two two one"]]

    for change in ({"search.beam": 1}, {"translate_with": f"{teacher},{moved}"}):
        translated.clear()
        prepared(student, {f"data.train.2.{key}": value for key, value in change.items()})
        assert len(translated) == 4


def test_a_killed_or_refused_run_keeps_its_blocks(student, translated, tmp_path, monkeypatch):
    student |= SAMPLING
    unbroken = seqmill.train(student, {"out": tmp_path / "unbroken"}).path
    translated.clear()
    translate = Translator.translate

    def dying(self, texts):
        if len(translated) == 2:
            raise KeyboardInterrupt
        return translate(self, texts)

    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(Translator, "translate", dying)
        seqmill.train(student)
    assert_same_run(seqmill.train(student).path, unbroken)
    assert [*chain(*translated)] == ENGLISH

    translated.clear()
    student["out"] = tmp_path / "refused"
    with pytest.raises(InputError, match=r"there is no file .*none.de"):
        seqmill.train(student, {"data.valid.source": tmp_path / "none.de", "data.strict": False})
    assert not translated
    with pytest.raises(InputError, match=r"valid.at"):
        seqmill.train(student, {"valid.at": 99})
    seqmill.train(student)
    assert [*chain(*translated)] == ENGLISH


def translate_as(rank_info, recipe):
    """Train as one process, of which the last has a cache of its own, and return its blocks."""
    blocks, translate = [], Translator.translate
    Translator.translate = lambda self, texts: blocks.append(texts) or translate(self, texts)
    pytest.MonkeyPatch().setattr(BLOCK, 8)
    own = {"data.cache": f"{recipe['out']}-cache"} if rank_info.rank == 2 else {}
    train_as(rank_info, recipe | own)
    return [texts for texts in blocks if isinstance(texts, list)]


def test_three_processes_share_the_blocks_and_sample_what_one_does(student, teacher, tmp_path):
    student |= SAMPLING
    alone = seqmill.train(student, {"out": tmp_path / "alone"}).path
    by_rank = results(3, translate_as, student | {"parallel.processes": 3})
    assert by_rank == [[ENGLISH[:8], ENGLISH[24:]], [ENGLISH[8:16]], [ENGLISH[16:24]]]
    assert identity(student["out"])["data"] == identity(alone)["data"]
    assert_close_runs(student["out"], alone, 1e-3)
    other_seed = prepared(student, {"data.train.2.search.seed": 2})
    assert other_seed.identity.data["data.train"] != identity(alone)["data"]["data.train"]


def test_resuming_refuses_another_teacher_before_translating(
    student, teacher, translated, tmp_path
):
    seqmill.train(student, {"train.minutes": 1e-9})
    translated.clear()
    changes = {
        "translate_with": ({"translate_with": with_start(toy_recipe(tmp_path))["model.init"]}),
        "search": {"search.beam": 1},
        "": {"target": write_lines(tmp_path / "other.en", ENGLISH[1:])},
    }
    for name, change in changes.items():
        with pytest.raises(InputError, match=rf"^data.train.2.?{name} has changed since"):
            seqmill.train(student, {f"data.train.2.{key}": x for key, x in change.items()})
    with pytest.raises(InputError, match=r"data.train has changed"):
        seqmill.train(student, {"data.train.2.tag": "<BT>"})
    moved = shutil.copytree(Path(teacher, "model"), tmp_path / "moved")
    stored = Path(student["out"], "recipe.yaml")
    assert seqmill.train(
        stored, {"data.train.2.translate_with": moved, "train.minutes": None}
    ).finished
    assert not translated
    assert str(tmp_path) not in Path(student["out"], "model/provenance.json").read_text()
    seqmill.export(student["out"], to="transformers", out=tmp_path / "exported")
    weights = json.loads((moved / "provenance.json").read_text())["sha256"]
    assert re.search(f"translations by .*{weights}", (tmp_path / "exported/README.md").read_text())


def test_a_tag_follows_the_prefix_and_hides_no_validation_text(student, trained, tmp_path):
    leaked = Path(trained["data.valid.source"]).read_text().splitlines()[3]
    write_lines(tmp_path / "news.en", [leaked.upper(), *ENGLISH])
    student |= {"data.train.2.tag": "<BT>", "data.source_prefix": "say: "}
    run = prepared(student)
    assert [target for _, target in pairs_of(run)] == ENGLISH
    assert all(source.startswith("say: <BT> ") for source, _ in pairs_of(run))
    assert pairs_of(run, "1")[0] == (f"say: {REAL[0][1]}", REAL[0][0])


def test_a_validation_text_stays_out_in_however_many_ways_it_is_translated(
    student, trained, tmp_path, monkeypatch
):
    leaked = Path(trained["data.valid.source"]).read_text().splitlines()[3]
    write_lines(tmp_path / "news.en", [leaked, f" {leaked}", leaked.upper(), *ENGLISH])
    numbers = itertools.count()
    monkeypatch.setattr(
        "seqmill.training.setup.teachers.teacher.best_text", lambda _: f"way {next(numbers)}"
    )
    run = prepared(student, {"data.strict": False})
    assert [target for _, target in pairs_of(run)] == ENGLISH


def test_a_model_does_not_expect_the_tag_however_many_sources_have_it(student, tmp_path):
    for name, text in zip(("real.en", "real.de"), REAL[1], strict=True):
        write_lines(tmp_path / name, [text])
    assert not prepared(student, {"data.train.2.tag": "<BT>"}).task.stored.sources.has_leads


def test_a_score_is_of_real_pairs_that_no_teacher_was_trained_on(student, tmp_path, capsys):
    unseen = unseen_pairs(3, 11, TAUGHT)
    known = [pair for pair in TAUGHT[100:] if pair[0].count(" ") > 5][:2]
    rows = [{"source": german, "target": english} for english, german in (*known, *unseen)]
    valid = {"data.valid": write_rows(tmp_path / "valid.jsonl", rows), "valid.max_examples": None}
    ((examples, _),) = prepared(student, valid).stages.stage_runs[0].valid.values()
    assert examples.texts == [german for _, german in unseen]
    assert "2 pairs that the model or a teacher was trained on" in capsys.readouterr().err


def test_a_student_validates_on_the_slice_of_a_teacher_that_shares_its_pairs(student, tmp_path):
    student = {key: x for key, x in student.items() if "valid" not in key} | {"data.hold_out": 9}
    reverse = as_distillation({key: x for key, x in student.items() if "train.2" not in key})
    ((held_out, _),) = prepared(reverse).stages.stage_runs[0].valid.values()
    teacher = seqmill.train(reverse, {"out": tmp_path / "reverse"}).path
    student |= {"data.train.2.translate_with": teacher, "data.strict": False}
    student |= {"data.train.2.search.beam": 40, "data.train.2.search.length_penalty": -10}
    sets = prepared(student).stages.stage_runs[0].valid
    assert list(sets) == ["1"]
    assert {english for (english,) in sets["1"].examples.references} == set(held_out.texts)


def test_unusable_translations_are_left_out_by_file_and_line(student, tmp_path, capsys):
    news = write_lines(tmp_path / "news.en", ["", "one" * 200, " ", *ENGLISH])
    assert [target for _, target in pairs_of(prepared(student))] == ENGLISH
    said = capsys.readouterr().err
    assert f"1 line that the teacher could not translate, left out: {news}:2 (" in said
    assert "translated 31/31" in said

    short = {"data.train.2.search.max_length": 5}
    with pytest.raises(InputError, match=r"lose \d+ of 31 lines.*length limit.*data.strict=false"):
        prepared(student, short)
    kept = pairs_of(prepared(student, short | {"data.strict": False}))
    assert kept and all(source.count(" ") < 4 for source, _ in kept)


def test_an_empty_translation_is_left_out(student, monkeypatch, capsys):
    monkeypatch.setattr(
        "seqmill.training.setup.teachers.teacher.best_text",
        lambda outputs: " " if outputs[0].text.startswith("eins") else outputs[0].text,
    )
    kept = [target for _, target in pairs_of(prepared(student))]
    assert kept == [text for text in ENGLISH if not text.startswith("one")] != ENGLISH
    assert "whose translation is empty, left out" in capsys.readouterr().err


def test_a_teacher_of_the_wrong_direction_is_refused(student, teacher, translated, tmp_path):
    wrong = as_distillation(student)
    wrong["data.train.2.target"] = write_lines(tmp_path / "news.txt", [de for _, de in REAL])
    del wrong["data.train.2.source"]
    with pytest.raises(
        InputError, match=r"wrong way: it has chrF \d+ on 16 pairs.*targets to sources"
    ):
        prepared(wrong)
    assert not translated
    prepared(wrong, {"data.strict": False})
    translated.clear()
    with pytest.raises(InputError, match="wrong way"):  # The cache now has all of its text.
        prepared(wrong)

    named = shutil.copytree(Path(teacher, "model"), tmp_path / "named")
    record = json.loads((named / "provenance.json").read_text())
    record["languages"] = {"source": ["en"], "target": ["de"]}
    (named / "provenance.json").write_text(json.dumps(record))
    only = {"data.train.1.target": None, "data.train.1.translate_with": named, "data.train.2": None}
    with pytest.raises(
        InputError, match=r"it reads en, and .*real.de is named for de, which it writes"
    ):
        prepared(student, only)
    assert not translated


def test_a_text_in_the_other_sides_language_is_refused(student, translated, tmp_path):
    german = [german for _, german in unseen_pairs(30, 7, TAUGHT)]
    student["data.train.2.target"] = write_lines(tmp_path / "news.txt", german)
    with pytest.raises(InputError, match=r"news.txt is given as targets, but .* like the sources"):
        prepared(student)
    assert not translated


def test_a_text_need_only_suit_one_corpus_of_real_pairs(student):
    """In a run of both directions without tags, the first corpus may be the other way round."""
    german, english = student["data.train.1.source"], student["data.train.1.target"]
    student |= {"data.train.1.source": english, "data.train.1.target": german}
    student |= {"data.train.3.source": german, "data.train.3.target": english}
    assert len(prepared(student).stages.stage_runs[0].train) > 2 * len(REAL)


def test_latin_words_do_not_make_chinese_text_english():
    draw = random.Random(0)

    def chinese():
        return "".join(chr(0x4E00 + draw.randrange(3000)) for _ in range(60))

    english = [english for english, _ in REAL]
    real = [Mock(cells=(text, chinese())) for text in english]

    def is_refused(texts):
        given = MagicMock(side="target")
        given.__iter__.return_value = [Mock(cells=(text,)) for text in texts]
        return _is_spelt_like_other_side(given, real)

    assert is_refused(english)
    assert not is_refused(f"{chinese()} {text[:12]}" for text in english)


def test_a_hub_model_teaches_and_must_be_told_its_language(student, tmp_path):
    folder = tmp_path / "t5"
    tasks = {"translation_en_to_de": {"prefix": "one: "}}
    write_stock("t5", folder, task_specific_params=tasks)
    student["data.train.2.translate_with"] = folder
    with pytest.raises(InputError, match=r"data.train.2.search.source_prefix is missing"):
        prepared(student)
    options = {"source_prefix": "one: ", "sample": True, "temperature": 100.0, "max_length": 60}
    student |= {f"data.train.2.search.{name}": value for name, value in options.items()}
    expected = zip(seqmill.load(folder).generate(ENGLISH, **options), ENGLISH, strict=True)
    found = pairs_of(prepared(student, {"data.strict": False}))
    assert found and set(found) <= set(expected)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        ("2.source=news.en", "give only data.train.2.target, to back-translate"),
        ("2.target=null 2.path=news.en", "a file of lines goes in data.train.2.target"),
        ("2.target=news.csv", "news.csv is a table; give it as data.train.2.path"),
        ("2.translate_with=runs/none", "data.train.2.translate_with: runs/none is not a run"),
        ("2.search.beam=wide", "data.train.2.search.beam should be"),
        ("2.search.bean=2", "unknown key data.train.2.search.bean; did you mean beam"),
        ("2.search.nbest=2", "unknown key data.train.2.search.nbest; the options are"),
        ("2.search.top_k=2", "turn data.train.2.search.sample on too"),
        ("2.search.passes=2", "passes is not for task=seq2seq"),
        ("2.search.precision=int4", "data.train.2.search.precision=int4: should be"),
        ("2.search=2", "is a group of keys, such as data.train.2.search.beam"),
        ("1.tag=x", "data.train.1.tag has no effect without data.train.1.translate_with"),
        ("translate_with=x", "as in data.train.1.translate_with"),
    ],
)
def test_a_mistake_is_refused_by_its_key(student, arguments, message, cli, tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    shutil.copy("news.en", "news.csv")
    result = cli("train", *words(student), *(f"data.train.{x}" for x in arguments.split()))
    assert result.status == 2 and message in result.err
    assert not Path(student["out"]).exists()


def test_only_the_training_pairs_of_a_translator_have_a_teacher(student, teacher, tmp_path):
    corpus = [{"source": tmp_path / "news.en", "translate_with": teacher}]
    with pytest.raises(InputError, match=r"validation needs real pairs"):
        prepared(student, {"data.valid": corpus})
    language_model = student | {"task": "causal_lm"}
    with pytest.raises(InputError, match=r"data.train.2.translate_with is no key of this task"):
        prepared(language_model)
    text = {"data.train": tmp_path / "news.en", "data.valid": None, "data.max_length": 16}
    start = with_start(merged(language_model, text))["model.init"]
    with pytest.raises(InputError, match=r"does not translate; name an encoder-decoder"):
        prepared(student, {"data.train.2.translate_with": start})


def test_distilling_a_recipes_only_corpus_takes_two_keys(recipe, teacher):
    run = prepared(
        recipe,
        {"data.train.1.target": None, "data.train.1.translate_with": teacher, "data.valid": None},
    )
    assert [source for source, _ in pairs_of(run, "1")] == [x for x, _ in TAUGHT[:60]]
    assert not run.stages.stage_runs[0].valid


def test_the_tools_translate_little_or_once(
    student, translated, tmp_path, monkeypatch, sweeps_in_process
):
    monkeypatch.setattr("seqmill.tools.check.command._MOST_UPDATES", 2)
    monkeypatch.setattr("seqmill.tools.verify._TRANSLATED_LINES", 5)
    short = _shorten_run(from_mapping(student), 2, tmp_path)
    assert [target for _, target in pairs_of(prepared(short))] == ENGLISH[:5]

    cleaned = seqmill.clean(student, {"out": tmp_path / "cleaned"})
    assert "corpus 2 has only one side" in str(cleaned) and len(translated) == 1

    translated.clear()
    seqmill.sweep(student, {"out": tmp_path / "sweep"}, vary={"seed": [1, 2]})
    assert [*chain(*translated)] == ENGLISH

    translated.clear()
    write_lines(tmp_path / "news.en", [english for english, _ in unseen_pairs(200, 8, TAUGHT)])
    checked = seqmill.check(student)
    assert list(map(len, translated)) == [50]
    assert "200 lines of" in str(checked) and "must first be translated" in str(checked)
    monkeypatch.setattr(BLOCK, 1024)
    real = prepared(student).stages.examples
    assert checked.corpora[1].examples == len(real.by_corpus()["2"])
