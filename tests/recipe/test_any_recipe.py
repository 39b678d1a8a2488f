"""Whatever its bytes or its values, a recipe is read, or refused with one short, safe message."""

import pytest
import yaml
from any_input import ANY_VALUE, result_or_clear_error
from hypothesis import example, given
from hypothesis import strategies as st

from seqmill.core.registry import BUILT_IN, task_named_by_user
from seqmill.recipe.data import ListedCorpus
from seqmill.recipe.parse import parse
from seqmill.recipe.schema import Stage
from seqmill.recipe.sources import from_arguments, to_yaml
from seqmill.recipe.unused import refuse_unused_keys
from seqmill.training.setup.request import merge_settings, read_request

PLAIN = {"out": "run", "data.train": "a.tsv"}
PIECES = [
    *("train", "steps", "seed", "data", "stages", "optim.lr", "data.train", "path", "task", "1e4"),
    *(": ", ":", "\n", "\n  ", "- ", "? ", "[", "]", "{", "}", ",", "&a ", "*a", "<<", "---", "|"),
    *("!!int ", "!!bool ", "!!set ", "!!binary ", "!!timestamp ", "!!map ", "!!seq ", "!!null "),
    *("!x ", "!!merge ", "%YAML 1.1", "null", "=", '"', "'", r"\U99999999", r"\e", r"\ud800", "#"),
    *("\t", "\r", "\0", "\ufeff", "\u202e", "\x85", "é"),
]
FILES = st.one_of(
    st.binary(),
    st.builds(
        str.encode,
        st.lists(st.sampled_from(PIECES)).map("".join),
        st.sampled_from(["utf-8", "utf-8", "utf-16"]),
    ),
)


def keys_of(task):
    keys = [key for key, _ in task_named_by_user(task).recipe_type.walk() if key != "task"]
    groups = {key.rpartition(".")[0] for key in keys} - {""}
    listed = [f"stages.{n}.{key}" for n in (1, 2) for key in Stage.model_fields]
    listed += [f"data.train.{n}.{key}" for n in (1, 2) for key in ListedCorpus.model_fields]
    odd = ["data.train.2", "data.train.1.columns.source", "stages.1", "stages.²", "stages.0.lr"]
    return st.sampled_from([*keys, *sorted(groups), *listed, *odd]) | st.text(max_size=8)


KEYS = {task: keys_of(task) for task in BUILT_IN}


@pytest.fixture(scope="module")
def path(tmp_path_factory):
    return tmp_path_factory.mktemp("recipes") / "r.yaml"


def read(recipe, overrides):
    """Read a recipe as `train` does, and see that the copy which a run stores reads the same."""
    request = read_request(merge_settings(recipe, overrides))
    refuse_unused_keys(request.recipe, request.given)
    stored = yaml.safe_load(to_yaml(request.recipe.model_dump()))
    assert parse(type(request.recipe), merge_settings(stored, None)) == request.recipe


@given(FILES)
@example(b"seed: !!int x")
@example(b"seed: !!bool x\nout: !!timestamp 2020-99-99")
@example(b"train: !!map x")
@example(rb'out: "\U99999999"')
def test_any_bytes(path, content):
    path.write_bytes(content)
    result_or_clear_error(read, path, PLAIN | {"task": "seq2seq"})


@given(st.data(), st.sampled_from(BUILT_IN))
def test_any_values_in_python(data, task):
    base, overrides = (data.draw(st.dictionaries(KEYS[task], ANY_VALUE, max_size=2)) for _ in "12")
    result_or_clear_error(read, PLAIN | {"task": task} | base, overrides)


@given(st.data(), st.sampled_from(BUILT_IN))
def test_any_arguments(data, task):
    values = ANY_VALUE.map(str) | st.lists(st.sampled_from(PIECES), max_size=5).map("".join)
    arguments = data.draw(st.lists(st.tuples(KEYS[task], values).map("=".join), max_size=2))
    result_or_clear_error(lambda: read(PLAIN | {"task": task}, from_arguments(arguments)))
