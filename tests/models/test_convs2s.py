"""ConvS2S by two routes. tests/interop/test_fairseq.py compares it with fairseq's."""

import pytest
import torch
from support import (
    assert_close,
    conv_recipe,
    final_states,
    job_for,
    number_pairs,
    pack,
    random_sentences,
    relative_error,
    write_pairs,
)

import seqmill
from seqmill.models.convs2s import ConvConfig, ConvS2S

ROUNDING = 1e-6  # Attention's softmax is in fp32, even in a model in fp64.


@pytest.fixture
def model():
    layers = [(8, 3), (12, 2), (12, 5, 2, False), (6, 1, 0)]
    shape = {"vocab_size": 23, "max_length": 20, "width": 8, "output_width": 10, "dropout": 0.2}
    model = ConvS2S(ConvConfig(encoder=layers, decoder=layers, **shape))
    model.initialise(1, zero_branches=False)
    return model.double()


def test_a_packed_batch_is_each_pair_alone_with_the_same_dropout(model):
    sources, targets = random_sentences([1, 7, 3]), random_sentences([6, 1, 4], 1)

    def states(ids):
        source, target = (pack([side[n] for n in ids], ids) for side in (sources, targets))
        return final_states(model, target, source)

    assert_close(states([0, 1, 2]), torch.cat([states([n]) for n in range(3)]), ROUNDING)


def test_decoding_step_by_step_is_decoding_whole(model):
    source, targets = pack(random_sentences([2, 7])), torch.tensor(random_sentences([6, 6], 1))
    states = final_states(model.eval(), pack(targets.tolist()), source)
    expected = model.log_probs(states).view(2, 6, -1)
    decoding = model.start_decoding(model.encode(source), pack(targets[:, :2].tolist()))
    assert_close(decoding.step(targets[:, 1]), expected[:, 1], ROUNDING)
    decoding.select(torch.tensor([1, 1]), torch.tensor([1]))
    for place in range(2, 6):
        assert_close(decoding.step(targets[[1, 1], place]), expected[[1, 1], place], ROUNDING)


def test_the_encoders_gradient_is_scaled_by_the_number_of_attentions(model):
    def loss():
        return final_states(model, pack([[5, 6]]), pack([[7, 8, 9]])).square().sum()

    (bias := model.encoder.last.bias).grad, before = None, loss()
    before.backward()
    with torch.no_grad():
        bias += 1e-6 * bias.grad
        assert relative_error((loss() - before) / 1e-6, 6 * bias.grad.square().sum()) < 1e-4


def test_it_learns_by_nesterov_momentum(tmp_path):
    recipe = conv_recipe(tmp_path) | write_pairs(tmp_path, "train", number_pairs(2000, 1, 3))
    recipe |= write_pairs(tmp_path, "valid", number_pairs(20, 2, 3)) | {
        "model.width": 48,
        "model.dropout": 0,
    }
    own = {"optim.name": "nag", "optim.weight_decay": 0, "train.steps": 200, "log.every": 200}
    assert seqmill.train(recipe, own).metrics["chrf"] > 90


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"model.heads": 2}, "is a Transformer's key"),
        ({"model.encoder": "4x256"}, "write COUNTxCHANNELS:KERNEL"),
        ({"model.architecture": None, "model.decoder": "1x8:3"}, "are for model.architecture"),
    ],
)
def test_keys_of_the_other_architecture_are_refused(tmp_path, settings, message):
    with pytest.raises(seqmill.InputError, match=message):
        job_for(conv_recipe(tmp_path) | settings)
