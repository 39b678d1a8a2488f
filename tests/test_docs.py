"""The manual's links, terms, quoted messages and tables of defaults, and the shipped recipes."""

import ast
import json
import math
import re
import runpy
from pathlib import Path

import pytest
from support import ONE_UPDATE, TOY_RECIPES, hub_folder, newest_checkpoint, rows, toy_recipe

import seqmill
from seqmill.core.registry import task_named_by_user
from seqmill.data.tokenizers.vocabulary import _default_vocab_size
from seqmill.recipe.sources import from_file

ROOT = Path(__file__).parents[1]
DOCS = ROOT / "docs"
PAGES = [ROOT / "README.md", *sorted(DOCS.glob("*.md"))]
# What someone from the field searches for, and what the explanation has to mention.
TERMS = {
    "learning rate": "optim.lr",
    "warm-up": "optim.warmup",
    "gradient accumulation": "train.micro_tokens",
    "mixed precision": "train.precision",
    "data parallel": "parallel.processes",
    "special token": "tokenizer.add_tags",
    "KV cache": "--batch-size",
    "early stopping": "valid.patience",
    "fine-tuning": "model.init",
}


def sections(page):
    """Return the heading and the text of each section of a page, by its anchor."""
    text = page.read_text("utf-8", "replace")
    text = re.sub(
        r"^```.*?^```", lambda code: code[0].replace("\n#", "\n #"), text, flags=re.M | re.S
    )
    parts = re.split(r"^#+ (.*)", text, flags=re.M)[1:]
    return {
        re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-"): (heading, body)
        for heading, body in zip(parts[::2], parts[1::2], strict=True)
    }


def table(page, anchor):
    """Return the rows below the header of a section's last table, without backticks."""
    lines = re.findall(r"(?:^\|.*\n)+", sections(DOCS / page)[anchor][1], re.M)[-1].splitlines()
    return [[cell.strip() for cell in line.replace("`", "").split("|")[1:-1]] for line in lines[2:]]


def numbers(text):
    return [float(number.replace(",", "")) for number in re.findall(r"\d[\d,]*(?:\.\d+)?", text)]


def model_section(task, **keys):
    return type(task_named_by_user(task).recipe_type().model)(**keys)


def identity_of(run):
    return json.loads((newest_checkpoint(run) / "checkpoint.json").read_text())["identity"]


def resolved_recipe(recipe, overrides):
    """Return every key of a run, which is stopped after its first update."""
    run = seqmill.train(recipe, overrides | ONE_UPDATE)
    return identity_of(run.path)["recipe"]


def test_the_references_are_current():
    for name, page in runpy.run_path(str(DOCS / "make_references.py"))["PAGES"].items():
        assert (DOCS / name).read_text("utf-8") == page(), "run docs/make_references.py"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_links_lead_somewhere(page):
    prose = re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.M | re.S)
    for file, anchor in re.findall(r"\]\((?!http)([^)#]*)#?([^)]*)\)", prose):
        target = page.parent / file if file else page
        assert target.exists()
        assert not anchor or anchor in sections(target), f"{file}#{anchor}"


def test_the_readme_lists_every_page():
    linked = set(re.findall(r"\]\(docs/([\w-]+\.md)", sections(PAGES[0])["manual"][1]))
    assert linked == {page.name for page in PAGES[1:]}


@pytest.mark.parametrize("term", TERMS)
def test_the_glossary_leads_to_a_section_that_explains_the_term(term):
    glossary = (DOCS / "glossary.md").read_text("utf-8")
    file, anchor = re.search(rf"^\| \[{term}\]\(([^)#]+)#?(.*?)\)", glossary, re.M | re.I).groups()
    page = sections(DOCS / file)
    heading, text = page[anchor] if anchor else next(iter(page.values()))
    assert term.lower() in heading.lower()
    assert term.lower() in " ".join(text.lower().split())
    assert TERMS[term] in text


def test_troubleshooting_quotes_real_messages():
    texts = [
        node.value.replace("`", "")
        for path in (ROOT / "src").rglob("*.py")
        for node in ast.walk(ast.parse(path.read_text("utf-8")))
        if isinstance(node, ast.Constant) and isinstance(node.value, str)
    ]
    source = "\n".join(texts)
    quoted = re.findall(r"^\| `(.*?)` \|", (DOCS / "troubleshooting.md").read_text("utf-8"), re.M)
    fragments = [fragment.strip() for message in quoted for fragment in message.split("…")]
    assert len(quoted) > 30
    assert [fragment for fragment in fragments if fragment not in source] == []


def test_the_table_of_presets_is_the_codes():
    documented = {}
    for task, name, *cells in table("training.md", "model-presets"):
        *shape, millions = numbers(" ".join(cells))
        documented.setdefault(task, {})[name] = (*shape, round(millions * 1e6))
    documented |= {"mask_predict": documented["seq2seq"], "rerank": documented["bert"]}
    assert documented == {task: model_section(task).presets for task in documented}


def test_the_table_of_convs2s_presets_is_the_codes():
    for name, width, encoder, decoder, _ in table("translation.md", "convs2s"):
        model = model_section("seq2seq", architecture="convs2s", preset=name).resolved(0, None)
        assert (model.width, model.encoder, model.decoder) == (int(width), encoder, decoder)


def test_the_table_of_elmo_presets_is_the_codes():
    for name, *cells in table("elmo.md", "model-presets"):
        *shape, millions = numbers(" ".join(cells))
        words = round(millions * 1e6)
        model = model_section("elmo").resolved(words, None)
        assert model.preset == name
        assert [model.width, model.cell, sum(model.filters), model.highways] == shape
        assert words == 0 or model_section("elmo").resolved(words - 1, None).preset != name


def test_the_table_of_architectures_is_the_codes(tmp_path):
    keys = ("model.norm", "model.norm_place", "model.positions", "model.activation")
    for task, *parts, length in table("training.md", "default-architectures"):
        (tmp_path / task).mkdir()
        chosen = resolved_recipe(TOY_RECIPES[task](tmp_path / task), {"data.max_length": None})
        assert [chosen[key] for key in keys] == parts
        assert [chosen["data.max_length"]] == numbers(length)


def test_the_table_of_learning_rates_is_the_codes(recipe, tmp_path):
    width = 64
    for name, _, rule in table("training.md", "optimisers"):
        rate, *reference_width = numbers(rule)
        if reference_width:
            rate *= math.sqrt(reference_width[0] / width)
        overrides = {"optim.name": name, "model.width": width, "out": tmp_path / name}
        assert resolved_recipe(recipe, overrides)["optim.lr"] == pytest.approx(rate)


def test_the_table_of_defaults_is_the_codes(tmp_path):
    rules = {key: numbers(rule) for key, rule, _ in table("training.md", "what-is-chosen-for-you")}
    # This corpus is large enough for the rules, and not their bounds, to decide.
    recipe = toy_recipe(tmp_path, train=4000)
    chosen = resolved_recipe(recipe, {"train.steps": None, "train.batch_tokens": None})
    run = Path(recipe["out"])
    tokens = json.loads((run / "statistics.json").read_text())["corpora"][0]["tokens"]
    updates = identity_of(run)["total_steps"]

    factor, step, largest = rules["tokenizer.vocab_size"]
    assert _default_vocab_size(round((16 * step / factor) ** 2)) == 16 * step
    assert (_default_vocab_size(1), _default_vocab_size(10**12)) == (step, largest)
    assert chosen["model.dropout"] == rules["model.dropout"][0]
    factor, least, most = rules["train.batch_tokens"]
    batch_tokens = 2 ** round(math.log2(factor * math.sqrt(tokens)))
    assert least < chosen["train.batch_tokens"] == batch_tokens < most
    factor, fewest_updates, least, most = rules["train.epochs"]
    epochs = max(factor / math.sqrt(tokens), fewest_updates * batch_tokens / tokens)
    assert least < chosen["train.epochs"] == min(round(epochs), most)
    assert chosen["optim.weight_decay"] == rules["optim.weight_decay"][1]
    assert chosen["optim.name"] == "muon"
    assert chosen["optim.warmup"] == round(rules["optim.warmup"][0] / 100 * updates)
    epoch = updates // chosen["train.epochs"]
    assert chosen["valid.every"] == epoch * math.ceil(rules["valid.every"][0] / epoch)
    assert chosen["checkpoint.every"] == rules["checkpoint.every"][0]


def with_brief_teacher(path):
    """Make a recipe's files and a stand-in for its teacher, and return keys that let it write."""
    Path("few").mkdir()
    for name, source in (
        ("pairs.en", "train.en"),
        ("pairs.de", "train.de"),
        ("text.de", "test2016.de"),
    ):
        Path("few", name).symlink_to(Path("data/multi30k", source).resolve())
    search = {"beam": 8, "length_penalty": -10, "max_length": 4}
    teacher = train_briefly(path.with_stem("multi30k")).path
    keys = {"translate_with": teacher} | {f"search.{name}": x for name, x in search.items()}
    return {f"data.train.2.{key}": x for key, x in keys.items()} | {"data.strict": False}


def train_briefly(path):
    """Make one update of a recipe, after doing the same for the run that it starts from."""
    small = {"model.preset": "tiny", "train.steps": 1, "train.batch_tokens": 256}
    small |= {"valid.max_examples": 3}
    settings = from_file(path)
    if settings.get("loss.distil"):  # A few made-up scores stand in for the start's.
        judged = map(str.split, Path(settings["data.qrels"]).read_text().splitlines())
        lines = [f"{query} Q0 {name} 0 {grade} x\n" for query, _, name, grade in judged]
        Path(settings["data.train"]).write_text("".join(lines))
        small["data.depth"] = 100
    if "data.train.2.translate_with" in settings:
        small |= with_brief_teacher(path)
    for key in filter(re.compile(r"data\.train((\.\d)?\.(source|target))?").fullmatch, settings):
        file = Path(settings[key])
        small[key] = Path("short", file)
        small[key].parent.mkdir(parents=True, exist_ok=True)
        small[key].write_bytes(b"".join(file.read_bytes().splitlines(keepends=True)[:300]))
    if "optim.warmup" in settings:
        small["optim.warmup"] = 1
    init = settings.get("model.init", "")
    if init.startswith("runs/"):
        train_briefly(path.with_stem(Path(init).name))
    elif init:
        hub_folder(init)
        small |= {"model.preset": None, "train.batch_examples": 1, "valid.max_examples": 1}
    if settings["task"] == "embed":
        small |= {"train.batch_examples": 2, "data.max_length": 16}
        small |= {"valid.max_docs": 9} if "data.docs" in settings else {}
    return seqmill.train(path, small)


@pytest.mark.parametrize("path", sorted(ROOT.glob("recipes/*.yaml")), ids=lambda path: path.name)
def test_every_recipe_runs(path, real_data, tmp_path, monkeypatch):
    (tmp_path / "data").symlink_to(real_data)
    (tmp_path / "recipes").symlink_to(path.parent)
    monkeypatch.chdir(tmp_path)
    monkeypatch.setattr("seqmill.tasks.causal_lm.samples._ANSWER_TOKENS", 2)
    run = train_briefly(path)
    assert run.finished and run.step == 1
    (update,) = rows(run.path, "train")
    assert update["skipped"] == 0 and update["tokens"] > 0 and update["grad_norm"] > 0
    # A value that is not finite is logged as null, and equals nothing that the run returns.
    validations = rows(run.path, "valid")
    settings = identity_of(run.path)["recipe"]
    assert [row["step"] for row in validations] == ([0, 1] if settings["model.init"] else [1])
    metric = settings["valid.metric"]
    assert pytest.approx(run.metrics[metric]) in [row[metric] for row in validations]
