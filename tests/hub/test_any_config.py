"""Whatever a model's JSON files hold, it runs, or is refused with one short, safe message."""

import json
import shutil
from contextlib import contextmanager
from pathlib import Path

import pytest
from any_input import ANY_VALUE, result_or_clear_error
from hypothesis import given
from hypothesis import strategies as st
from stock import write_stock

import seqmill
from seqmill.core import model_folder
from seqmill.utils import memory

FILES = [
    ("ours", "config.json"),
    ("gpt2", "config.json"),
    ("gpt2", "generation_config.json"),
    ("t5", "config.json"),  # transformers runs this one.
]
ABSENT = object()


@pytest.fixture(scope="module")
def models(trained, tmp_path_factory):
    folder = tmp_path_factory.mktemp("models")
    shutil.copytree(Path(trained["out"], "model"), folder / "ours")
    for name in ("gpt2", "t5"):
        write_stock(name, folder / name)
    return folder


def places(content, above=()):
    """Yield the keys that lead to each value in some JSON."""
    items = content.items() if isinstance(content, dict) else ()
    for key, value in enumerate(content) if isinstance(content, list) else items:
        yield (*above, key)
        yield from places(value, (*above, key))


@contextmanager
def holding(path, content):
    original = path.read_bytes()
    path.write_bytes(content)
    try:
        yield
    finally:
        path.write_bytes(original)


def changed(path, place, value):
    content = parent = json.loads(path.read_bytes())
    for key in place[:-1]:
        parent = parent[key]
    parent[place[-1]] = value
    if value is ABSENT:
        del parent[place[-1]]
    return holding(path, json.dumps(content).encode())


def run(folder):
    seqmill.load(folder).generate(["one two"], max_length=2)


@given(st.data(), st.sampled_from(FILES), ANY_VALUE | st.just(ABSENT))
def test_any_value(models, data, file, value):
    path = models.joinpath(*file)
    place = data.draw(st.sampled_from(list(places(json.loads(path.read_bytes())))))
    with changed(path, place, value):
        result_or_clear_error(run, path.parent)


@given(st.data(), st.sampled_from(FILES), st.binary(max_size=8))
def test_any_bytes(models, data, file, inserted):
    path = models.joinpath(*file)
    content = path.read_bytes()
    start, end = sorted(data.draw(st.integers(0, len(content))) for _ in "12")
    with holding(path, content[:start] + inserted + content[end:]):
        result_or_clear_error(run, path.parent)


@pytest.mark.parametrize(
    ("file", "key", "value", "message"),
    [
        (0, "settings.transformer.encoder_layers", 10**6, "encoder_layers=1000000: .* 1,000$"),
        (0, "settings.transformer.width", 65536, "over the limit of 1.0 GB"),
        (0, "settings.transformer.ffn", 65536, "does not fit config.json"),
        (0, "settings.framing.start", 9999, "no token 9999"),
        (1, "n_layer", 10**6, "n_layer=1000000: .* 1,000$"),
        (1, "n_positions", 2**20, "does not fit"),
        (2, "num_beams", 10**6, "num_beams .*limit of 1,024"),
        (3, "num_decoder_layers", 10**6, "num_decoder_layers=1000000: .* 1,000$"),
        (3, "num_labels", 10**9, "num_labels=1000000000: .* 65,536$"),
        (3, "d_ff", 10**9, "d_ff=1000000000: .* 262,144$"),
        (3, "vocab_size", 2**24, "over the limit of 1.0 GB"),
        (3, "d_ff", 10**5, "does not fit the weights"),
    ],
)
def test_a_size_past_its_limit_is_refused_before_the_model_is_built(
    models, monkeypatch, file, key, value, message
):
    monkeypatch.setattr(memory, "machine_bytes", lambda: 1e9)
    if key != "num_beams":
        monkeypatch.setattr(model_folder, "build_model", None)
    path = models.joinpath(*FILES[file])
    with changed(path, key.split("."), value), pytest.raises(seqmill.InputError, match=message):
        run(path.parent)
