import numpy as np
import pytest
from support import number_pairs, write_pairs

from seqmill import InputError
from seqmill.data import store
from seqmill.data.corpus import Corpus
from seqmill.data.tables.columns import ReadOptions
from seqmill.data.tokenizers.learning import learn_tokenizer
from seqmill.recipe.data import SplitFiles

PAIRS = [*number_pairs(25, 0), ("", "nichts")]
TOKENIZER = learn_tokenizer([side for pair in PAIRS for side in pair], 300)


@pytest.fixture
def opened(tmp_path, monkeypatch):
    monkeypatch.setattr(store, "_ROWS_AT_ONCE", 7)
    source, target = write_pairs(tmp_path, "train", PAIRS).values()

    def open_now():
        files = SplitFiles(source=source, target=target)
        corpus = Corpus.find("data.train", files, {"source": "s", "target": "t"}, ReadOptions())
        return store.open_store(corpus, TOKENIZER, tmp_path)

    return open_now


def test_the_store_holds_what_the_tokenizer_gives(opened):
    ids = np.array([25, 3, 24, 3, 0, 7])
    for side, column in enumerate(opened().columns):
        expected = [[*row, 2] for row in TOKENIZER.encode([PAIRS[n][side] for n in ids])]
        tokens, lengths = column.pack(ids, 2)
        assert [part.tolist() for part in np.split(tokens, np.cumsum(lengths)[:-1])] == expected


def test_it_is_rebuilt_only_when_a_file_changes_or_it_is_damaged(opened, tmp_path, capsys):
    def rebuilt():
        capsys.readouterr()
        return opened().digest, "Tokenising" in capsys.readouterr().err

    digest, _ = rebuilt()
    source = tmp_path / "train.source"
    source.touch()
    assert rebuilt() == (digest, False)
    next(tmp_path.glob("tokens-*/1.tokens")).write_bytes(b"half")
    assert rebuilt() == (digest, True)
    tokens = next(tmp_path.glob("tokens-*/0.tokens"))
    tokens.write_bytes(bytes(tokens.stat().st_size))
    assert rebuilt() == (digest, True)
    source.write_bytes(source.read_bytes().replace(b"\n", b"\r\n"))
    assert rebuilt() == (digest, True)
    source.write_bytes(source.read_bytes().replace(b"one", b"two", 1))
    assert rebuilt()[0] != digest


def test_nothing_is_cached_from_other_bytes_than_those_that_name_it(opened, tmp_path, monkeypatch):
    source = tmp_path / "train.source"
    original = source.read_bytes()
    write_store = store._write_store

    def write_from_a_replacement(*arguments):
        source.write_bytes(original.replace(b"one", b"seven"))
        try:
            write_store(*arguments)
        finally:
            source.write_bytes(original)

    with monkeypatch.context() as patch, pytest.raises(InputError, match="changed while"):
        patch.setattr(store, "_write_store", write_from_a_replacement)
        opened()
    assert opened().columns[0].tokens.tolist() == [
        token for ids in TOKENIZER.encode([source for source, _ in PAIRS]) for token in ids
    ]
