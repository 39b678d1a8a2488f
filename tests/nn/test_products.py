import gc
from concurrent.futures import ThreadPoolExecutor
from unittest.mock import patch

import pytest
import torch
from support import ONE_UPDATE, assert_close, assert_same_run, job_for, relative_error
from torch.nn.functional import cross_entropy

import seqmill
from seqmill.core.results import Prompt
from seqmill.decode.options import GenerationOptions
from seqmill.nn import loss, products
from seqmill.nn.linear import Linear
from seqmill.nn.products import Rule, constant_weights
from seqmill.optim.polar import orthogonalise
from seqmill.tools.profile.flops import counting_flops
from seqmill.utils.hardware import Hardware

ZEN_3 = {"sse4a": True, "avx2": True}
needs_onednn = pytest.mark.skipif(
    products.choose_rule(ZEN_3, torch.__version__) == products.MKL,
    reason="this PyTorch makes only plain products",
)
ROUTES = [
    pytest.param(products.MKL, id="MKL"),
    pytest.param(Rule(min_work=0, only_packed=True), id="packed", marks=needs_onednn),
    pytest.param(Rule(min_work=0), id="oneDNN", marks=needs_onednn),
]


@pytest.fixture(params=ROUTES)
def rule(request, monkeypatch):
    monkeypatch.setattr(products, "RULE", request.param)
    return request.param


def outputs_and_gradients(forward, layer, x, dtype):
    with torch.autocast("cpu", torch.bfloat16, enabled=dtype == torch.bfloat16):
        with torch.inference_mode():
            inferred = forward(layer, x)
        out = forward(layer, x).relu_()
    gradients = torch.autograd.grad(out.square().sum(), [x, *layer.parameters()])
    return [inferred, out.detach(), *gradients]


# bf16 rounds each value by up to 0.4%.
@pytest.mark.parametrize(("dtype", "tolerance"), [(torch.float32, 1e-5), (torch.bfloat16, 0.01)])
@pytest.mark.parametrize("constant", [False, True])
def test_every_route_gives_torch_s_result_and_gradients(rule, constant, dtype, tolerance):
    torch.manual_seed(0)
    cases = [(0, 24, 8), (1, 24, 8), (5, 7, 1), (5, 1, 7), (64, 8, 24), (77, 70, 33), (77, 33, 70)]
    for number, (tokens, width, outputs) in enumerate(cases):
        layer = Linear(width, outputs, bias=number % 2 == 0)
        x = torch.randn(tokens, 2 * width, requires_grad=True)[:, ::2]
        with constant_weights([layer] if constant else []):
            results = outputs_and_gradients(Linear.forward, layer, x, dtype)
        expected = outputs_and_gradients(torch.nn.Linear.forward, layer, x, dtype)
        for ours, theirs in zip(results, expected, strict=True):
            assert (ours.shape, ours.dtype) == (theirs.shape, theirs.dtype)
            assert ours.equal(theirs) or relative_error(ours.float(), theirs.float()) < tolerance


@pytest.mark.parametrize("vocabulary", [9, 50])
def test_every_route_gives_torch_s_loss_and_gradients(rule, monkeypatch, vocabulary):
    monkeypatch.setattr(loss, "_CPU_CHUNK", 1)
    monkeypatch.setattr(loss, "_MIN_ROWS", 14)
    torch.manual_seed(0)
    layer, x = Linear(16, vocabulary), torch.randn(37, 16, requires_grad=True)
    targets = torch.randint(vocabulary, (37,))
    with constant_weights([layer]):
        ours = loss.projected_cross_entropy(x, layer.weight, targets, 0.1, layer.bias).loss
    logits = x @ layer.weight.T + layer.bias
    theirs = cross_entropy(logits, targets, label_smoothing=0.1, reduction="sum")
    found, expected = (
        [total, *torch.autograd.grad(total, [x, *layer.parameters()])] for total in (ours, theirs)
    )
    for pair in zip(found, expected, strict=True):
        assert_close(*pair)


@pytest.mark.parametrize("shape", [(24, 24), (60, 20), (20, 60), (24, 20)])
def test_every_route_orthogonalises_alike(rule, shape):
    matrices = torch.randn(3, *shape, generator=torch.Generator().manual_seed(0))
    assert_close(orthogonalise(matrices), orthogonalise(matrices.double()).float(), 1e-3)


@needs_onednn
def test_a_run_on_onednn_resumes_bit_for_bit(recipe, monkeypatch, tmp_path):
    monkeypatch.setattr(products, "RULE", Rule(min_work=0))
    recipe |= {"train.steps": 3}
    seqmill.train(recipe | ONE_UPDATE)
    whole = seqmill.train(recipe | {"out": tmp_path / "whole"})
    assert_same_run(seqmill.train(recipe).path, whole.path)


@needs_onednn
def test_a_predictor_sees_weights_that_change_between_its_calls(recipe, monkeypatch):
    job = job_for(recipe)
    predictor = job.task.predictor([job.model.eval()], Hardware.choose("cpu"))
    prompts = [Prompt(1, "one two", reference="eins zwei")]

    def score(rule):
        monkeypatch.setattr(products, "RULE", rule)
        return predictor.score(prompts, GenerationOptions())[0].outputs[0].score

    with patch.object(products, "_pack", wraps=products._pack) as pack:
        before = score(Rule(min_work=0))
    assert pack.called
    for weight in job.model.parameters():
        weight.data.normal_(0, 0.3, generator=torch.Generator().manual_seed(0))
    assert score(Rule(min_work=0)) == pytest.approx(score(products.MKL), rel=1e-4) != before


def test_every_route_is_counted_without_its_padding(rule):
    layer = Linear(16, 8)
    with constant_weights([layer]), counting_flops(torch.device("cpu")) as counter:
        layer(torch.randn(21, 16))
    assert counter.get_total_flops() == 2 * 21 * 16 * 8
    assert rule == products.RULE


def test_a_rule_sends_its_products_to_onednn_and_no_others(rule):
    layer, x = Linear(16, 8), torch.randn(20, 16, requires_grad=True)
    with (
        constant_weights([layer]),
        patch.object(products, "_pack", wraps=products._pack) as pack,
        patch.object(products, "_onednn", wraps=products._onednn) as onednn,
    ):
        for _ in range(2):
            layer(x).sum().backward()
    expected = (0, 0) if rule == products.MKL else (1, 2) if rule.only_packed else (1, 6)
    assert (pack.call_count, onednn.call_count) == expected


@pytest.mark.parametrize("half", [False, True])
def test_no_copy_of_a_weight_outlives_the_promise_that_it_is_constant(rule, half):
    layer, x = Linear(16, 8, bias=False), torch.randn(20, 16)
    with torch.no_grad(), torch.autocast("cpu", enabled=half):
        with constant_weights([layer]):
            before = layer(x)
        layer.weight.data.neg_()
        with constant_weights([layer]):
            with constant_weights([layer]):
                assert layer(x).equal(-before)
            assert layer(x).equal(-before)
    products.keep_weights_constant([layer])
    key = id(layer.weight)
    assert key in products._CONSTANT
    del layer
    gc.collect()
    assert key not in products._CONSTANT


def test_threads_share_the_copies_and_get_the_same_bits(rule):
    layer, inputs = Linear(64, 48), torch.randn(1, 30, 64).expand(16, -1, -1)
    with constant_weights([layer]), ThreadPoolExecutor(4) as pool:
        first, *others = pool.map(layer, inputs)
    assert all(map(first.equal, others))


def test_the_copies_of_a_large_model_are_bounded(monkeypatch):
    monkeypatch.setattr(products, "_MAX_COPIED_BYTES", 4 * 30 * 30)
    model = torch.nn.Sequential(*(Linear(width, width, bias=False) for width in (20, 40, 25, 10)))
    with constant_weights([model]):
        copied = [id(layer.weight) in products._CONSTANT for layer in model]
    assert copied == [False, False, True, True]


@needs_onednn
def test_the_rule_follows_from_the_cpu_and_the_release():
    zen_5, xeon = ZEN_3 | {"avx512_f": True}, {"avx2": True, "avx512_f": True, "sse4a": False}
    assert products.choose_rule(ZEN_3, "2.13.0+cpu") == products.AMD_AVX2
    assert products.choose_rule(zen_5, "2.11.0") == products.AMD_AVX512
    assert products.choose_rule(xeon, "2.13.0") == products.MKL
    assert products.choose_rule(zen_5, "2.130.0") == products.MKL
    assert products.choose_rule({"architecture": "arm64"}, "2.13.0") == products.MKL


def test_batches_of_any_size_make_few_shapes_with_little_padding():
    weight = torch.empty(8, 8, dtype=torch.bfloat16)
    padded = {rows: products.round_up_rows(rows, weight) for rows in range(2049)}
    assert len(set(padded.values())) <= 100
    assert all(rows <= more <= rows + 1.5 * rows**0.5 for rows, more in padded.items())
    assert all(padded[more] == more for more in padded.values())
    assert products.round_up_rows(501, weight.double()) == 501
