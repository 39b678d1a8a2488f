"""What several test files share."""

import json
import random
import re
import subprocess
import sys
import tempfile
from contextlib import closing, contextmanager
from pathlib import Path
from unittest import mock

import forks
import numpy as np
import pytest
import torch
from safetensors.torch import load_file

from seqmill import InputError
from seqmill.core.model_folder import write_model
from seqmill.data.tokenizers.json_tokenizer import JsonTokenizer
from seqmill.decode.characters import whole_characters
from seqmill.hub.download import download
from seqmill.metrics.text import Bleu, Chrf
from seqmill.models.config import TransformerConfig
from seqmill.models.transformer import Transformer
from seqmill.nn.batch import PackedBatch, PackedSequences
from seqmill.nn.layout import Layout
from seqmill.parallel.group import ProcessGroup
from seqmill.recipe.sources import from_mapping
from seqmill.tasks.seq2seq.task import Seq2Seq
from seqmill.training.setup.prepare import prepare, start
from seqmill.training.setup.request import read_request
from seqmill.training.update import compute_gradient
from seqmill.utils import rng
from seqmill.utils.messages import quiet

ENGLISH = "zero one two three four five six seven eight nine".split()  # noqa: SIM905
GERMAN = "null eins zwei drei vier fünf sechs sieben acht neun".split()  # noqa: SIM905
COMMAND = [sys.executable, "-m", "seqmill"]
# The time is up at once, so each command makes one update.
ONE_UPDATE = {"train.minutes": 1e-9}

# One entry for each choice that the Transformer is composed of.
VARIANTS = {
    "default": {},
    "post-learned-gelu": {"norm_place": "post", "positions": "learned", "activation": "gelu"},
    "rms-rotary-swiglu": {"norm": "rms", "positions": "rotary", "activation": "swiglu"},
    "untied-all-dropout": {
        "tie_output": False,
        "attention_dropout": 0.2,
        "activation_dropout": 0.2,
    },
}


def number_pairs(count, seed, longest=8):
    """A toy translation task: digits spelt in English, and in German."""
    draws = random.Random(seed)
    numbers = [
        [draws.randrange(10) for _ in range(draws.randint(1, longest))] for _ in range(count)
    ]
    return [tuple(" ".join(side[n] for n in row) for side in (ENGLISH, GERMAN)) for row in numbers]


def write_lines(path, lines):
    path.write_bytes("".join(f"{line}\n" for line in lines).encode())
    return path


def write_pairs(folder, split, pairs):
    """Write two line files, and give the settings that name them."""
    return {
        f"data.{split}.{side}": str(write_lines(folder / f"{split}.{side}", lines))
        for side, lines in zip(("source", "target"), zip(*pairs, strict=True), strict=True)
    }


def unseen_pairs(count, seed, seen=()):
    """Pairs that are not among those `seen`, and are too long to be in a small corpus by chance."""
    pairs = dict.fromkeys(number_pairs(4 * count + 20, seed))
    return [pair for pair in pairs if pair[0].count(" ") > 1 and pair not in seen][:count]


def toy_recipe(folder, train=60, valid=7):
    pairs = number_pairs(train, 1)
    return {
        "task": "seq2seq",
        "out": str(folder / "run"),
        **write_pairs(folder, "train", pairs),
        **write_pairs(folder, "valid", unseen_pairs(valid, 2, pairs)),
        "model.layers": 1,
        "model.width": 16,
        "model.heads": 2,
        "model.ffn": 32,
        "train.batch_tokens": 100,
        "train.steps": 6,
        "train.device": "cpu",
        "log.every": 1,
        "log.tensorboard": False,
    }


def counting_documents(count, seed):
    """Each counts on from some digit, in one language, through sentences of a few words."""
    draws, documents = random.Random(seed), []
    for _ in range(count):
        names, at, lines = draws.choice([ENGLISH, GERMAN]), draws.randrange(10), []
        for _ in range(draws.randint(1, 9)):
            size = draws.randint(1, 7)
            lines.append(" ".join(names[(at + n) % 10] for n in range(size)) + ".")
            at += size
        documents.append(lines)
    return documents


def write_documents(path, documents):
    return str(write_lines(path, [line for lines in documents for line in (*lines, "")]))


def document_recipe(folder, task, train=30, valid=5):
    recipe = {key: x for key, x in toy_recipe(folder).items() if not key.startswith("data.")}
    return recipe | {
        "task": task,
        "data.train": write_documents(folder / "train.txt", counting_documents(train, 1)),
        "data.valid": write_documents(folder / "valid.txt", counting_documents(valid, 2)),
        "data.max_length": 24,
    }


def conversations(count, seed):
    """The user says some digits in English, up to three times, and each answer is their German."""
    pairs = iter(number_pairs(3 * count, seed, longest=6))
    return [
        [
            {"role": role, "content": f"{text}{'.' * seed}"}
            for _ in range(1 + number % 3)
            for role, text in zip(("user", "assistant"), next(pairs), strict=True)
        ]
        for number in range(count)
    ]


def write_rows(path, rows):
    return str(write_lines(path, map(json.dumps, rows)))


def chat_recipe(folder, train=30, valid=5):
    recipe = document_recipe(folder, "causal_lm") | {"data.max_length": 80}
    for seed, (split, count) in enumerate((("train", train), ("valid", valid)), 1):
        rows = [{"messages": messages} for messages in conversations(count, seed)]
        recipe[f"data.{split}"] = write_rows(folder / f"{split}.jsonl", rows)
    return recipe


def retrieval_recipe(folder, queries=20):
    """A query is two digits in English. Its documents are those that begin with them in German."""
    draws = random.Random(1)
    asked = [divmod(n, 10) for n in draws.sample(range(100), queries)]
    documents, qrels, run = [], [], []
    for query, digits in enumerate(asked):
        for place in range(5):
            begun = digits if place < 1 + query % 2 else draws.sample(range(10), 2)
            rest = [draws.randrange(10) for _ in range(draws.choice([0, 3, 9, 30]))]
            documents.append(f"d{query}-{place}\t" + " ".join(GERMAN[n] for n in (*begun, *rest)))
            qrels += [f"q{query} 0 d{query}-{place} {2 - place}"] * (begun is digits)
            run.append(f"q{query} Q0 d{query}-{place} 0 {draws.random():.3f} toy")
    files = {
        "queries": [f"q{n}\t{ENGLISH[a]} {ENGLISH[b]}" for n, (a, b) in enumerate(asked)],
        "docs": documents,
        "qrels": qrels,
        "train": run[25:],
        "valid": run[:25],
    }
    recipe = {key: x for key, x in toy_recipe(folder).items() if not key.startswith("data.")}
    recipe |= {f"data.{name}": str(write_lines(folder / name, x)) for name, x in files.items()}
    sizes = {"data.max_length": 24, "train.batch_tokens": 300, "loss.negatives": 2}
    return recipe | sizes | {"task": "rerank"}


def embedding_recipe(folder, train=40):
    """Each query is some digits in English. Its positive and any negative are in German."""
    pairs = number_pairs(train, 1)
    recipe = {key: x for key, x in toy_recipe(folder).items() if not key.startswith("data.")}
    for split, own in (("train", pairs), ("valid", unseen_pairs(7, 2, pairs))):
        rows = [(*pair, own[n - 1][1] + " null" if n % 3 else "") for n, pair in enumerate(own)]
        lines = ["query\tpositive\tnegative", *map("\t".join, rows)]
        recipe[f"data.{split}"] = str(write_lines(folder / f"{split}.tsv", lines))
    return recipe | {"task": "embed", "train.batch_tokens": 200}


def write_squad(path, count, seed, longest=12):
    """Each passage has one German word among English ones, and that answers its question."""
    draws, paragraphs = random.Random(seed), []
    for _ in range(count):
        before, after = (draws.choices(ENGLISH, k=draws.randint(2, longest)) for _ in "12")
        answer = {"text": draws.choice(GERMAN), "answer_start": len(" ".join(before)) + 1}
        questions = [{"question": draws.choice(ENGLISH), "answers": [answer]}]
        context = " ".join([*before, answer["text"], *after])
        paragraphs.append({"context": context, "qas": questions})
    path.write_text(json.dumps({"data": [{"paragraphs": paragraphs}]}))
    return path


def tagged_sentences(count, seed, longest=9):
    """Sentences of digits with IOB2 tags. `fünf` and `sechs` begin an entity, and `zero` is one."""
    draws = random.Random(seed)
    phrases = [[(word, "O")] for word in ENGLISH[1:]] + [[("zero", "B-NIL")], [("sechs", "B-DE")]]
    phrases += [[("fünf", "B-DE"), *((x, "I-DE") for x in GERMAN[n:9])] for n in (7, 8)]
    return [
        [pair for phrase in draws.choices(phrases, k=draws.randint(3, longest)) for pair in phrase]
        for _ in range(count)
    ]


def write_conll(path, sentences):
    return write_documents(path, [list(map("\t".join, sentence)) for sentence in sentences])


def tag_recipe(folder, train=40, valid=5):
    """Some of its sentences are read in several windows."""
    return document_recipe(folder, "tag") | {
        "data.train": write_conll(folder / "train.txt", tagged_sentences(train, 1, 18)),
        "data.valid": write_conll(folder / "valid.txt", tagged_sentences(valid, 2, 24)),
        "data.max_length": 16,
    }


def poem_recipe(folder):
    recipe = document_recipe(folder, "songnet") | {"data.max_length": 40}
    for split, count in (("train", 40), ("valid", 5)):
        poems = enumerate(lines[:4] for lines in counting_documents(count, count))
        lines = [f"someone<s1>{ENGLISH[n % 3]}<s2>{'</s>'.join(verses)}" for n, verses in poems]
        write_lines(Path(recipe[f"data.{split}"]), lines)
    return recipe


def elmo_recipe(folder):
    recipe = document_recipe(folder, "elmo") | {"data.max_length": 5, "train.batch_tokens": 35}
    del recipe["model.heads"], recipe["model.ffn"]
    return recipe | {"model.cell": 24, "model.filters": "4,4,6", "loss.samples": 8}


def labelled_rows(count, seed):
    """Texts of digits in one language or in both, each labelled by that."""
    draws = random.Random(seed)
    rows = {}
    for english, german in number_pairs(count, seed, longest=6):
        texts = {"en": english, "de": german, "both": f"{english} {german}"}
        label = draws.choice(list(texts))
        rows[texts[label]] = label
    return list(rows.items())


def write_table(path, header, rows):
    return str(write_lines(path, ["\t".join(map(str, row)) for row in (header, *rows)]))


def labels_recipe(folder):
    train = labelled_rows(60, 1)
    valid = [row for row in labelled_rows(9, 2) if row not in train]
    recipe = {key: x for key, x in toy_recipe(folder).items() if not key.startswith("data.")}
    for split, rows in (("train", train), ("valid", valid)):
        recipe[f"data.{split}"] = write_table(folder / f"{split}.tsv", ("text", "label"), rows)
    return recipe | {"task": "classify", "data.max_length": 24}


def with_start(recipe):
    """Give a recipe a `model.init`: the untrained weights of its own shape, quickly written."""
    plain = {key: x for key, x in recipe.items() if not key.startswith(("loss.", "model.init"))}
    request = read_request(from_mapping(plain | {"optim.name": "adamw"}))
    folder = Path(tempfile.mkdtemp(dir=request.out.parent))
    with quiet():
        run = prepare(request, folder / "cache", None)
    write_model(folder / "model", recipe["task"], run.task, run.model.state_dict())
    return recipe | {"model.init": str(folder / "model")}


def with_lora(recipe):
    """Have a recipe train adapters on its start, at a rate that soon makes them matter."""
    started = recipe if "model.init" in recipe else with_start(recipe)
    return started | {"model.lora.rank": 2, "optim.lr": 0.01}


def reshaped(recipe, shape):
    """Change the model's shape, and that of any model that it starts from."""
    return with_start(recipe | shape) if "model.init" in recipe else recipe | shape


def gan_recipe(folder):
    recipe = with_start(document_recipe(folder, "maskgan") | {"data.max_length": 6})
    return recipe | {"loss.adversarial": True}


def conv_recipe(folder):
    recipe = toy_recipe(folder) | {"model.architecture": "convs2s"}
    del recipe["model.heads"], recipe["model.ffn"]
    return recipe


# For each built-in task and variant, from a folder to the settings of a very short run.
TOY_RECIPES = {
    "seq2seq": toy_recipe,
    "causal_lm": lambda folder: document_recipe(folder, "causal_lm"),
    "bert": lambda folder: document_recipe(folder, "bert"),
    "rerank": retrieval_recipe,
    "embed": embedding_recipe,
    "classify": labels_recipe,
    "tag": tag_recipe,
    "songnet": poem_recipe,
    "elmo": elmo_recipe,
    "maskgan": gan_recipe,
    "mask_predict": lambda folder: toy_recipe(folder) | {"task": "mask_predict"},
    "self-critical": lambda folder: with_start(
        toy_recipe(folder) | {"loss.reward": "chrf", "data.max_length": 10}
    ),
    "convs2s": conv_recipe,
    "chat": chat_recipe,
}


def hub_folder(name):
    try:
        return download(name)
    except InputError as error:
        if "check the network" not in str(error) and "HTTP 403" not in str(error):
            raise
        pytest.skip(f"the hub does not serve {name} here")


def job_for(recipe, group=None):
    group = group or ProcessGroup()
    request = read_request(from_mapping(recipe | {"parallel.processes": group.world_size}))
    return start(prepare(request, request.out.with_name("cache"), None), group)


def first_gradient(recipe, group=None):
    """What the engine learns of the first update, and its gradient as one vector."""
    # AdamW's initialisation, since with Muon's most gradients start at zero.
    job = job_for(recipe | {"optim.name": "adamw"}, group)
    with closing(job.prefetcher()) as prefetcher:
        found = compute_gradient(job.state, prefetcher, job.strategy, 0)
    parts = [x.fetch().flatten().cpu() for _, x in sorted(job.strategy.gradients(0).items())]
    return found, torch.cat(parts) / found.loss_scale


def tamper(monkeypatch, change):
    """Pass each training forward pass's sums through `change(call number, inputs, sums)`."""
    losses, calls = Seq2Seq.losses, iter(range(1, 10**6))

    def tampered(self, model, inputs):
        sums = losses(self, model, inputs)
        if model.training:
            change(next(calls), inputs, sums)
        return sums

    monkeypatch.setattr(Seq2Seq, "losses", tampered)


def poison(bad_calls):
    def change(call, _, sums):
        if call in bad_calls:
            sums["loss"].register_hook(lambda grad: grad * torch.nan)

    return change


def exhaust(*_):
    torch.empty(2**60, dtype=torch.uint8)


def rows(run, split=None):
    """The rows of metrics.jsonl, less the figures that depend on the machine."""
    found = map(json.loads, (Path(run) / "metrics.jsonl").read_text().splitlines())
    return [
        {name: value for name, value in row.items() if name not in ("seconds", "memory_mb")}
        for row in found
        if split in (None, row["split"])
    ]


def newest_checkpoint(run):
    return max((Path(run) / "checkpoints").glob("step-*"), key=lambda path: int(path.name[5:]))


def assert_same_run(first, second):
    """The same logs, and the same bytes of last weights, optimiser state and best weights."""
    assert rows(first) == rows(second)
    for name in ("model.safetensors", "optimiser.safetensors"):
        ours, theirs = (newest_checkpoint(run) / name for run in (first, second))
        assert ours.read_bytes() == theirs.read_bytes()
    best = "model/model.safetensors"
    assert (Path(first) / best).read_bytes() == (Path(second) / best).read_bytes()


def assert_close_runs(first, second, tolerance):
    """The same logs, up to rounding."""
    for found, expected in zip(rows(first), rows(second), strict=True):
        assert found.pop("split") == expected.pop("split")
        assert found == pytest.approx(expected, rel=tolerance)


def weights(folder, name="model.safetensors"):
    return load_file(Path(folder) / name)


def snapshot(folder):
    files = [path for path in Path(folder).rglob("*") if path.is_file()]
    return {path: path.read_bytes() for path in files if path.name != ".seqmill-lock"}


def by_the_card(folder, text):
    code = re.search(r"```python\n.*?\n(.*?)```", (folder / "README.md").read_text(), re.DOTALL)[1]
    names = {"folder": str(folder), "text": text}
    exec(code, names)
    return names["output"]


def words(settings):
    return [f"{key}={value}" for key, value in settings.items()]


def run_command(*arguments, **options):
    return subprocess.run([*COMMAND, *map(str, arguments)], capture_output=True, **options)


def run_forked(*arguments, **options):
    """Like `run_command`, without the seconds in which each process imports torch."""
    return forks.run([*COMMAND, *arguments], **options)


def random_transformer(**changes):
    """A small model in fp64 in which every parameter matters, biases and norms included."""
    shape = {"vocab_size": 23, "max_length": 64, "width": 16, "heads": 2, "ffn": 24}
    config = shape | {"encoder_layers": 2, "decoder_layers": 2, "dropout": 0.2} | changes
    model = Transformer(TransformerConfig(**config))
    model.initialise(1, zero_branches=False)
    generator = torch.Generator().manual_seed(2)
    with torch.no_grad():
        for parameter in model.parameters():
            parameter += 0.2 * torch.randn(parameter.shape, generator=generator)
    return model.double()


def random_sentences(lengths, seed=0):
    draws = np.random.default_rng(seed)
    return [draws.integers(4, 23, length).tolist() for length in lengths]


def pack(sentences, ids=None):
    """Tokens and their layout. With example ids, dropout is on."""
    dropout_keys = None if ids is None else rng.mix(7, np.array(ids))
    lengths = np.array([len(sentence) for sentence in sentences])
    tokens = torch.tensor([token for sentence in sentences for token in sentence])
    return PackedSequences(tokens, Layout.of(lengths, dropout_keys))


def final_states(model, target, source=None, rows=None):
    """The states that a model's forward pass gives, for packed sequences."""
    return model(PackedBatch(*target, source, rows)).states


def gradient(model):
    return torch.cat([parameter.grad.flatten() for parameter in model.parameters()])


def text_scores(outputs, references, language=None):
    metrics = {"bleu": Bleu(language), "chrf": Chrf(language)}
    for metric in metrics.values():
        metric.add(outputs, references)
    return {name: metric.result().score for name, metric in metrics.items()}


def relative_error(found, expected):
    return float((found - expected).norm() / expected.norm())


def assert_close(found, expected, tolerance=1e-5):
    """Assert that no element is further off than `tolerance` times the largest expected one.

    Rounding grows with the size of the terms that are summed, and differs between processors, so
    an absolute bound that suits small numbers on one CPU fails for large ones on another. fp32
    rounds each operation by 6e-8, and the default leaves room for a deep model's worth of them.
    """
    found, expected = (torch.as_tensor(x, dtype=torch.float64).detach() for x in (found, expected))
    assert found.shape == expected.shape
    finite = expected.isfinite()
    assert torch.equal(found[~finite], expected[~finite])
    if finite.any():
        error, size = (found - expected)[finite].abs().max(), expected[finite].abs().max()
        assert error <= tolerance * size, f"off by {error:.2e}, among values up to {size:.2e}"


@contextmanager
def writing_any_bytes():
    """Let a barely trained model write bytes that make no character, as other libraries do."""
    unchecked = {
        "fragments": property(lambda _: {}),
        "without_broken_characters": lambda _, text, ids: text,
    }
    whole_characters.cache_clear()
    try:
        with mock.patch.multiple(JsonTokenizer, **unchecked):
            yield
    finally:
        whole_characters.cache_clear()
