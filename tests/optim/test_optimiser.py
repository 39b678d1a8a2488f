import copy

import pytest
import torch
from replay import counting_reads
from support import assert_close, random_transformer, relative_error

from seqmill.optim.muon import Muon, ParameterSharding
from seqmill.optim.optimiser import Optimiser, trained_parameters
from seqmill.optim.polar import _STEPS, orthogonalise
from seqmill.parallel.group import ProcessGroup
from seqmill.recipe.schema import OptimSection

SHAPES = [(12, 12), (36, 12), (12, 36), (12, 12)]


def test_muon_is_torchs_but_for_its_iteration(monkeypatch):
    monkeypatch.setattr(
        "torch.optim._muon._zeropower_via_newtonschulz", lambda x, *_: orthogonalise(x[None])[0]
    )
    torch.manual_seed(0)
    start = [torch.randn(shape) for shape in SHAPES]
    ours, theirs = copy.deepcopy(start), copy.deepcopy(start)
    muon = Muon(dict(zip("abcd", ours, strict=True)), 0.9, 0.1, ProcessGroup(), ParameterSharding())
    reference = torch.optim.Muon(theirs, 0.01, 0.1, 0.9, adjust_lr_fn="match_rms_adamw")
    for _ in range(3):
        for first, second in zip(ours, theirs, strict=True):
            first.grad = torch.randn_like(first)
            second.grad = first.grad.clone()
        for job in muon.jobs(0.01):
            job()
        reference.step()
    for before, first, second in zip(start, ours, theirs, strict=True):
        assert relative_error(first - before, second - before) < 1e-3


def test_adagrad_is_elmos_with_sums_that_start_at_one():
    torch.manual_seed(0)
    model = torch.nn.Linear(3, 2, bias=False)
    expected, sums = model.weight.detach().clone(), 1
    optimiser = Optimiser(
        model, trained_parameters(model), OptimSection(name="adagrad"), ProcessGroup()
    )
    for grad in torch.randn(3, 2, 3):
        model.weight.grad, sums = grad, sums + grad**2
        optimiser.step(0.2)
        expected -= 0.2 * grad / sums.sqrt()
    assert_close(model.weight, expected)


@pytest.mark.parametrize(
    ("settings", "reference", "options"),
    [
        ({"name": "adamw"}, torch.optim.AdamW, {"betas": (0.9, 0.98)}),
        ({"name": "adamw", "beta1": 0.5}, torch.optim.AdamW, {"betas": (0.5, 0.98)}),
        ({"name": "adamw", "beta2": 0.7}, torch.optim.AdamW, {"betas": (0.9, 0.7)}),
        # Muon leaves an embedding to AdamW.
        ({"name": "muon", "beta1": 0.5, "beta2": 0.7}, torch.optim.AdamW, {"betas": (0.5, 0.7)}),
        (
            {"name": "adagrad", "accumulator": 0.1},
            torch.optim.Adagrad,
            {"initial_accumulator_value": 0.1, "eps": 0},
        ),
    ],
)
def test_betas_and_the_accumulator_mean_what_they_do_in_torch(settings, reference, options):
    torch.manual_seed(0)
    model = torch.nn.Embedding(4, 3).double()
    expected = model.weight.detach().clone()
    optimiser = Optimiser(
        model, trained_parameters(model), OptimSection(**settings), ProcessGroup()
    )
    torch_optimiser = reference([expected], lr=0.1, **options)
    for grad in torch.randn(5, 4, 3, dtype=torch.float64):
        model.weight.grad, expected.grad = grad, grad.clone()
        optimiser.step(0.1)
        torch_optimiser.step()
    assert_close(model.weight, expected, 1e-12)  # These are in fp64.


@pytest.mark.parametrize("shape", SHAPES[:3])
def test_the_iteration_is_its_polynomial_on_the_singular_values(shape):
    matrix = torch.randn(shape, dtype=torch.float64, generator=torch.Generator().manual_seed(0))
    left, values, right = torch.linalg.svd(matrix, full_matrices=False)
    values /= values.norm(8)
    for a, b, c in _STEPS:
        values = a * values + b * values**3 + c * values**5
    found, of_zero = orthogonalise(torch.stack((matrix, 0 * matrix)))
    assert_close(found, left * values @ right, 1e-10)  # These are in fp64.
    assert not of_zero.any()


@pytest.mark.parametrize("size", [1e-12, 1, 1e12])
@pytest.mark.parametrize("shape", [(64, 64), (256, 64), (64, 128)])
def test_singular_values_that_differ_fifty_fold_all_come_near_one(shape, size):
    noise = torch.randn(shape, generator=torch.Generator().manual_seed(0))
    left, _, right = torch.linalg.svd(noise, full_matrices=False)
    values = torch.linalg.svdvals(
        orthogonalise((left * torch.logspace(0, -1.7, 64) @ right)[None] * size)
    )
    assert values.min() > 0.76 and values.max() < 1.24


@pytest.mark.parametrize("name", ["adamw", "muon"])
def test_matrices_decay_and_norms_and_biases_do_not(name):
    model = random_transformer().float()
    before = copy.deepcopy(model.state_dict())
    for parameter in model.parameters():
        parameter.grad = torch.zeros_like(parameter)
    optimiser = Optimiser(
        model, trained_parameters(model), OptimSection(name=name, weight_decay=0.5), ProcessGroup()
    )
    optimiser.step(0.1)
    for key, value in model.state_dict().items():
        exempt = "norm" in key or key.endswith("bias")
        assert_close(value, before[key] * (1 if exempt else 0.95), 1e-6)  # This is one product.
    on_muon = {key[:-9] for key in optimiser.state() if key.endswith("/momentum")}
    in_blocks = {key for key in before if ".layer." in key and key.endswith("weight")}
    assert on_muon == (in_blocks if name == "muon" else set())


@pytest.mark.parametrize("decay", [0.5, 1, 3])
@pytest.mark.parametrize("shape", [(64, 64), (256, 64), (64, 128)])
def test_in_bf16_the_iteration_stays_close_and_never_explodes(shape, decay):
    drawn = torch.randn(8, *shape, generator=torch.Generator().manual_seed(0))
    left, values, right = torch.linalg.svd(drawn, full_matrices=False)
    matrices = left * torch.arange(1.0, values.shape[1] + 1) ** -decay @ right
    found = orthogonalise(matrices, bf16=True)
    assert found.dtype == torch.float32 and torch.linalg.svdvals(found).max() < 1.35
    assert relative_error(found, orthogonalise(matrices)) < 0.15


@pytest.mark.parametrize("name", ["muon", "adamw", "bertadam", "lamb", "sgd", "nag", "adagrad"])
def test_steps_by_tensors_read_nothing_and_one_not_taken_changes_nothing(name):
    section = OptimSection(name=name, average=0.3, weight_decay=0 if name == "adagrad" else 0.1)

    def trained(steps):
        model = random_transformer().float()
        optimiser = Optimiser(model, trained_parameters(model), section, ProcessGroup())
        generator = torch.Generator().manual_seed(0)
        for number, lr, taken in steps:
            for weight in model.parameters():
                weight.grad = torch.zeros_like(weight)
                if taken:
                    weight.grad.normal_(generator=generator)
            with counting_reads() as reads:
                optimiser.step(lr, taken)
                optimiser.average(number, taken)
            assert not reads
        return model.state_dict() | optimiser.state()

    steps = [(1.0, 0.01, 1.0), (2.0, 0.02, 1.0), (9.0, 0.01, 1.0)]
    with_skips = [(1.0, 0.5, 0.0), steps[0], (2.0, 0.5, 0.0), *steps[1:]]
    by_tensors = trained(torch.tensor(steps))
    torch.testing.assert_close(by_tensors, trained(steps), rtol=1e-5, atol=1e-6)
    torch.testing.assert_close(by_tensors, trained(torch.tensor(with_skips)), rtol=0, atol=0)
