import pytest
import torch
from support import (
    assert_close,
    final_states,
    gradient,
    pack,
    random_sentences,
    random_transformer,
)

from seqmill.nn import lean
from seqmill.nn.positions import Rotary


@pytest.mark.parametrize("key_heads", [1, 2, 4])
def test_the_written_out_passes_give_what_autograd_does(key_heads, monkeypatch):
    llama = {"norm": "rms", "positions": "rotary", "activation": "swiglu", "encoder_layers": 0}
    model = random_transformer(**llama, heads=4, key_heads=key_heads)
    batch = pack(random_sentences([5, 1, 9]))

    def results():
        model.zero_grad()
        saved = []
        with torch.autograd.graph.saved_tensors_hooks(lambda x: saved.append(x) or x, lambda x: x):
            states = final_states(model, batch)
        (states * torch.linspace(-1, 2, 16)).sin().sum().backward()
        return states, gradient(model), len(saved)

    found = results()
    monkeypatch.setattr(lean, "is_eager_cpu_training", lambda _: False)
    expected = results()
    assert_close(found[0], expected[0], 1e-12)
    assert_close(found[1], expected[1], 1e-12)
    assert found[2] < expected[2]


def test_rotating_half_precision_gives_what_autograd_does():
    rotary, positions = Rotary(8), torch.tensor([0, 1, 2, 0, 700])
    qkv, weights = torch.randn(2, 5, 3, 4, 8, generator=torch.manual_seed(1)).bfloat16()
    exact = qkv.double().requires_grad_()
    expected = rotary(exact, positions)
    expected.backward(weights.double())
    found = lean.RotateInFp32.apply(qkv.requires_grad_(), rotary.angles(positions))
    found.backward(weights)
    for ours, right in ((found, expected), (qkv.grad, exact.grad)):
        assert ours.dtype == torch.bfloat16
        torch.testing.assert_close(ours.double(), right, rtol=2**-8, atol=1e-6)
