"""bilm-tf's own test weights, against the vectors that bilm-tf gave."""

import json
import shutil

import h5py
import numpy as np
import pytest
import torch
from support import assert_close, elmo_recipe, relative_error, weights, write_lines

import seqmill
from seqmill.cli import vectors


@pytest.fixture
def files(real_data, tmp_path):
    return shutil.copytree(real_data / "elmo", tmp_path / "elmo", copy_function=shutil.copyfile)


@pytest.fixture
def importing(cli, files):
    arguments = "--options", files / "options.json", "--out", files / "model"
    return lambda: cli("import", "elmo", files / "lm_weights.hdf5", *arguments)


def test_the_vectors_are_bilm_tfs(files, importing, cli, monkeypatch):
    assert importing().status == 0
    monkeypatch.setattr(vectors, "_LINES_AT_ONCE", 4)  # The state must outlast a block.
    for stream, lines in enumerate(
        json.loads((files / "lm_embeddings_sentences.json").read_text())
    ):
        path = write_lines(files / "in.txt", lines)
        result = cli("embed", files / "model", "--input", path, "--pooling", "none", "--carry")
        found = [np.array(json.loads(line)["vectors"]) for line in result.out.splitlines()]
        with h5py.File(files / f"lm_embeddings_{stream}.hdf5") as file:
            expected = [np.concatenate(file[str(n)][()], 1) for n in range(len(lines))]
        assert_close(np.concatenate(found), np.concatenate(expected))
        alone = seqmill.load(files / "model").embed(lines[:2], pooling="none")
        assert_close(alone[0], expected[0])
        # Without the first line's state, the second is further off than rounding could take it.
        assert relative_error(*map(torch.from_numpy, (alone[1], expected[1]))) > 1e-4


def test_skips_add_a_later_layers_input_and_stay_out_of_its_state(files, importing):
    def layers():
        shutil.rmtree(files / "model", ignore_errors=True)
        importing()
        return seqmill.load(files / "model").embed(["a b c d"], pooling="none", layer="all")[0]

    plain, options = layers(), (files / "options.json").read_text()
    (files / "options.json").write_text(options.replace("false", "true"))
    assert_close(layers(), np.stack([*plain[:2], plain[1] + plain[2]]), 1e-6)  # One addition.


def test_imported_weights_can_be_trained_on_with_a_new_softmax(files, importing, tmp_path):
    importing()
    recipe = {key: x for key, x in elmo_recipe(tmp_path).items() if not key.startswith("model.")}
    with pytest.raises(seqmill.InputError, match="have no softmax"):
        seqmill.load(files / "model").evaluate({"data.valid": recipe["data.valid"]})
    recipe |= {"model.init": files / "model", "model.freeze": "embedding"}
    before, after = weights(files / "model"), weights(seqmill.train(recipe).path / "model")
    same = {name for name in before if torch.equal(before[name], after[name])}
    assert same == {name for name in before if name.startswith("embedding.")}


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ('"dim": 64', '"dim": 32', "W_0 is (32, 256) and should be (32, 128)"),
        ('"n_layers": 2', '"n_layers": 3', "it has no RNN_0/RNN/MultiRNNCell/Cell2"),
        ('"n_highway": 2', '"n_highway": 1', "it also has CNN_high_1"),
        ('"relu"', '"exec"', "activation=exec: should be"),
        ('"projection_dim"', '"other"', "has no projection_dim"),
        ('"char_cnn"', '"other"', "has no char_cnn"),
        ('{"dim": 4}', "4", "is not laid out"),
    ],
)
def test_options_that_do_not_fit_are_refused(files, importing, old, new, message):
    (files / "options.json").write_text((files / "options.json").read_text().replace(old, new))
    result = importing()
    assert result.status == 2 and message in result.err and not (files / "model").exists()


def test_a_cut_file_and_a_link_to_another_file_are_refused(files, importing):
    shutil.copyfile(path := files / "lm_weights.hdf5", files / "other.hdf5")
    with h5py.File(path, "a") as file:
        del file["char_embed"]
        file["char_embed"] = h5py.ExternalLink(str(files / "other.hdf5"), "char_embed")
    assert "it has no char_embed" in importing().err
    path.write_bytes(path.read_bytes()[:5000])
    assert "cannot be read as HDF5" in importing().err
