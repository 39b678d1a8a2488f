"""Search options through the Python API. test_fairseq.py checks those that fairseq has too."""

import math
import random
from collections import Counter

import numpy as np
import pytest
import sacrebleu
import torch
from hypothesis import given
from hypothesis import strategies as st
from support import assert_close, final_states, number_pairs, pack, toy_recipe

import seqmill
from seqmill.decode.constraints import Constraints
from seqmill.decode.mbr import pairwise_chrf
from seqmill.decode.options import GenerationOptions

SOURCES, TARGETS = zip(*number_pairs(12, 8), strict=True)

# A log-probability is a difference between logits ten times its size, and has their rounding.
ROUNDING = 1e-4


@pytest.fixture(scope="module")
def unsure(tmp_path_factory):
    """A model that has only begun to learn, so that its distributions are broad."""
    recipe = toy_recipe(tmp_path_factory.mktemp("unsure"))
    return seqmill.load(seqmill.train(recipe, {"train.steps": 25, "data.valid": None}).path)


def distribution(model, source, prefix=()):
    """`[len(prefix) + 1, vocabulary]`, with no cache and no search."""
    tokenizer, (module,) = model._predictor.tokenizer, model._predictor.models
    with torch.no_grad():
        encoder_input = pack([[*tokenizer.encode([source])[0], 2]])
        states = final_states(module, pack([[2, *prefix]]), encoder_input)
        return (states @ module.projection.weight.T).softmax(1)


def texts(results):
    return [[item.text for item in found] for found in results]


@pytest.mark.parametrize(
    "options",
    [
        {"beam": 3, "nbest": 3, "no_repeat": 2, "prefix_tokens": 1},
        {"sample": True, "nbest": 7, "top_p": 0.9, "temperature": 0.8},
        {"sample": True, "mbr": True, "beam": 6, "nbest": 2, "top_k": 5},
    ],
)
def test_neither_batching_nor_order_changes_a_lines_outputs(unsure, options):
    expected = texts(unsure.search(SOURCES, references=TARGETS, **options))
    assert all(len(found) == options["nbest"] for found in expected)
    order = random.Random(0).sample(range(12), 12)
    for size in (1, 5):
        lines, references = ([side[n] for n in order] for side in (SOURCES, TARGETS))
        found = unsure.search(lines, references=references, batch_size=size, **options)
        assert texts(found) == [expected[n] for n in order]


@pytest.mark.parametrize(
    "options", [{}, {"temperature": 0.5}, {"top_k": 3}, {"top_p": 0.4}, {"top_k": 6, "top_p": 0.6}]
)
def test_samples_follow_the_models_distribution(unsure, any_bytes, options):
    weights = distribution(unsure, "one two")[0] ** (1 / options.get("temperature", 1))
    weights[[0, 1, 2]] = 0
    best = weights.argsort(descending=True)[: options.get("top_k")].tolist()
    kept = []
    while best[len(kept) :] and weights[kept].sum() < options.get("top_p", 2) * weights[best].sum():
        kept.append(best[len(kept)])
    (found,) = unsure.search(["one two"], sample=True, nbest=4000, max_length=1, **options)
    counts = Counter(item.tokens[0] for item in found)
    pieces = unsure._predictor.tokenizer.pieces(kept)
    assert counts.keys() <= set(pieces) and len(counts) > 1
    for piece, share in zip(pieces, (weights[kept] / weights[kept].sum()).tolist(), strict=True):
        assert abs(counts[piece] - 4000 * share) < 4 * math.sqrt(4000 * share) + 2


def test_batches_that_run_side_by_side_give_the_same_and_leave_the_threads(unsure, request):
    expected = unsure.generate(SOURCES)
    request.addfinalizer(lambda: torch.set_num_threads(1))
    torch.set_num_threads(2)
    assert unsure.generate(SOURCES, batch_size=2) == expected and torch.get_num_threads() == 2


def test_the_seed_changes_samples_and_top_1_is_greedy(unsure):
    assert unsure.generate(SOURCES, sample=True) != unsure.generate(SOURCES, sample=True, seed=2)
    assert unsure.generate(SOURCES, sample=True, top_k=1) == unsure.generate(SOURCES, beam=1)


@pytest.mark.parametrize("sample", [False, True])
def test_token_scores_are_those_of_an_uncached_pass(unsure, sample):
    ids = unsure._predictor.tokenizer._inner.token_to_id
    for source, found in zip(SOURCES, unsure.search(SOURCES, sample=sample, nbest=3), strict=True):
        for item in found:
            tokens = [*map(ids, item.tokens)]
            expected = distribution(unsure, source, tokens)[range(len(tokens) + 1), [*tokens, 2]]
            assert_close(item.log_probs, expected.log(), ROUNDING)
            assert item.score == pytest.approx(np.mean(item.log_probs))


@pytest.mark.parametrize("sample", [False, True])
def test_prefixes_lengths_and_repeats_are_obeyed(unsure, sample):
    prefixes = ["neun", "", "acht acht acht acht acht acht acht acht acht acht acht"] * 4
    options = {"min_length": 6, "max_length": 9, "no_repeat": 1, "sample": sample, "nbest": 1}
    for prefix, (item,) in zip(
        prefixes, unsure.search(SOURCES, prefixes=prefixes, **options), strict=True
    ):
        assert item.text.startswith(prefix)
        assert (
            item.text == prefix
            if len(prefix) > 9
            else 6 <= len(set(item.tokens)) == len(item.tokens) <= 9
        )
    found = unsure.search(
        SOURCES, min_length=0, max_length=1, max_length_ratio=0.5, length_penalty=9
    )
    assert [
        len(own[0].tokens) <= 1 + len(x.split()) // 2 for own, x in zip(found, SOURCES, strict=True)
    ] == [True] * 12


@pytest.mark.parametrize("size", [2, 3])
def test_no_repeat_forbids_exactly_the_repeats(size):
    tokens = torch.randint(3, 6, (20, 9), generator=torch.Generator().manual_seed(size))
    rules = Constraints(GenerationOptions(no_repeat=size), [99], [[]], 2, None, [])
    (found,) = rules.apply(torch.zeros(1, 20, 6), tokens, [0]).isinf().tolist()
    for row, banned in zip(tokens.tolist(), found, strict=True):
        seen = [row[start : start + size] for start in range(10 - size)]
        assert banned == [[*row[1 - size :], word] in seen for word in range(6)]


@given(st.lists(st.text("abc 汉", max_size=12), min_size=1, max_size=4))
def test_pairwise_chrf_is_sacrebleus(lines):
    expected = [[sacrebleu.sentence_chrf(a, [b]).score for b in lines] for a in lines]
    np.testing.assert_allclose(pairwise_chrf(lines), expected, rtol=1e-9)


def test_mbr_chooses_the_sample_most_like_the_rest(unsure):
    samples = texts(unsure.search(SOURCES, sample=True, nbest=8))
    chosen = unsure.generate(SOURCES, sample=True, beam=8, mbr=True)
    for text, own in zip(chosen, samples, strict=True):
        utility = {a: sum(sacrebleu.sentence_chrf(a, [b]).score for b in own) for a in own}
        assert utility[text] == pytest.approx(max(utility.values()))
    assert chosen != [own[0] for own in samples]


def test_rank_and_entropy_are_those_of_the_whole_distribution(unsure):
    sources, targets = [*SOURCES, "", "one"], [*TARGETS, "eins", ""]
    for source, target, item in zip(sources, targets, unsure.score(sources, targets), strict=True):
        ids = unsure._predictor.tokenizer.encode([target])[0]
        table = distribution(unsure, source, ids)
        orders = table.argsort(descending=True).tolist()
        ranks = [order.index(token) + 1 for order, token in zip(orders, [*ids, 2], strict=True)]
        assert (item.text, item.rank) == (target, pytest.approx(np.mean(ranks)))
        entropy = torch.distributions.Categorical(table).entropy().mean()
        assert item.entropy == pytest.approx(float(entropy), rel=ROUNDING)


def test_an_ensemble_averages_probabilities(recipe, trained):
    run = seqmill.train(recipe, {"checkpoint.every": 3}).path
    paths = sorted((run / "checkpoints").iterdir())
    first, second, both = (
        np.exp(seqmill.load(*members).score(["one two"], ["eins zwei"])[0].log_probs)
        for members in (paths[:1], paths[1:], paths)
    )
    np.testing.assert_allclose(both, (first + second) / 2, rtol=1e-5)
    with pytest.raises(seqmill.InputError, match="their vocabularies differ"):
        seqmill.load(run, trained["out"])


@pytest.mark.parametrize("precision", ["bf16", "fp16"])
def test_half_precision_differs_only_by_rounding(trained, precision):
    full, half = (
        [
            found[0]
            for found in seqmill.load(trained["out"], precision=name).search(
                SOURCES, alignment=True
            )
        ]
        for name in ("fp32", precision)
    )
    assert [item.text for item in half] == [item.text for item in full]
    scores = [item.score for item in full]
    half_scores = [item.score for item in half]
    assert half_scores != scores
    # bf16 keeps three digits of each logit, and a score is a small difference between logits.
    assert_close(half_scores, scores, 0.05)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"top_k": 3}, "turn sample on"),
        ({"temperature": 0}, "temperature should be"),
        ({"length_penalty": math.nan}, "length_penalty should be"),
        ({"min_length": 5, "max_length": 4}, "above max_length"),
        ({"prefix_tokens": 2}, "from references"),
        ({"prefixes": ["a", "b"]}, "1 lines but 2 prefixes"),
        ({"beams": 2}, "no search option beams"),
    ],
)
def test_options_that_cannot_hold_are_refused(unsure, options, message):
    with pytest.raises(seqmill.InputError, match=message):
        unsure.generate(["one"], **options)
