from itertools import product

import pytest
import torch
from support import VARIANTS, final_states, pack, random_sentences, random_transformer

from seqmill.decode.beam import _top_k_by_blocks, beam_search
from seqmill.decode.constraints import Constraints
from seqmill.decode.options import GenerationOptions

EOS, BANNED = 2, {0, 1, 2, 3}
SOURCES = random_sentences([5, 1, 12, 7, 7, 3, 9], seed=3)
LIMITS = [8, 3, 9, 1, 8, 6, 7]


def ending_model(**changes):
    """A model that likes to end, so that sentences finish at many different steps."""
    model = random_transformer(**changes).eval().requires_grad_(False)
    usual = final_states(model, pack(SOURCES), pack(SOURCES)).mean(0)
    model.projection.weight[EOS] += 2 * usual / usual.square().sum()
    return model


def search(model, sources, limits, beam, banned=BANNED):
    rules = Constraints(
        GenerationOptions(beam=beam), limits, [[]] * len(sources), EOS, None, banned
    )
    return beam_search(
        model.start_decoding(model.encode(pack(sources))), rules, torch.device("cpu")
    )


def log_probs(model, source, prefix):
    """After each token of `[EOS, *prefix]`, with no cache."""
    states = final_states(model, pack([[EOS, *prefix]]), pack([source]))
    return (states @ model.projection.weight.T).log_softmax(1)


def plain_search(model, source, limit, beam):
    """The same rules, one sentence and one hypothesis at a time."""
    live, finished = [(0.0, [])], []
    for length in range(limit + 1):
        words = [EOS] * (length > 0) + [w for w in range(23) if w not in BANNED and length < limit]
        options = []
        for total, prefix in live:
            following = log_probs(model, source, prefix)[-1].tolist()
            options += [(total + following[word], [*prefix, word]) for word in words]
        options.sort(reverse=True)
        finished += [(ids[:-1], x / len(ids)) for x, ids in options[:beam] if ids[-1] == EOS]
        live = [option for option in options if option[1][-1] != EOS][:beam]
        if len(finished) >= beam:
            break
    return sorted(finished[:beam], key=lambda item: -item[1])


def assert_same(found, expected):
    assert [item.tokens for item in found] == [tokens for tokens, _ in expected]
    assert [item.score for item in found] == pytest.approx([x for _, x in expected], rel=1e-5)


@pytest.mark.parametrize("beam", [1, 2, 5])
@pytest.mark.parametrize("variant", VARIANTS)
def test_cached_search_equals_uncached_at_any_batch_size(variant, beam):
    model = ending_model(**VARIANTS[variant])
    expected = [plain_search(model, *pair, beam) for pair in zip(SOURCES, LIMITS, strict=True)]
    for size in (1, 3, 7):
        for start in range(0, 7, size):
            part = slice(start, start + size)
            found = search(model, SOURCES[part], LIMITS[part], beam)
            for ours, theirs in zip(found, expected[part], strict=True):
                assert_same(ours, theirs)


def test_those_searches_end_both_by_choice_and_at_the_limit():
    found = search(ending_model(), SOURCES, LIMITS, 5)
    at_limit = {
        len(x.tokens) == limit for row, limit in zip(found, LIMITS, strict=True) for x in row
    }
    assert at_limit == {True, False}


def test_a_beam_wider_than_the_space_finds_all_of_it():
    model, source = ending_model(), SOURCES[0]
    everything = [list(ids) for length in (1, 2, 3) for ids in product((4, 5), repeat=length)]
    scored = [
        (ids, float(log_probs(model, source, ids)[range(len(ids) + 1), [*ids, EOS]].mean()))
        for ids in everything
    ]
    (found,) = search(model, [source], [3], 40, banned=set(range(23)) - {4, 5})
    assert_same(found, sorted(scored, key=lambda item: -item[1]))


def test_selecting_sentences_selects_all_that_belongs_to_them():
    options, processors = GenerationOptions(), [min, max, sum]
    three = Constraints(
        options, [3, 4, 5], [[6], [], [7]], EOS, 1, {0}, [8, 9, 10], True, processors
    )
    two = Constraints(options, [5, 3], [[7], [6]], EOS, 1, {0}, [10, 8], True, [sum, min])
    assert three.of([2, 0]) == two


@pytest.mark.parametrize("vocabulary", [1280, 1281, 2047])
def test_ranking_by_blocks_equals_ranking_everything(vocabulary):
    generator = torch.Generator().manual_seed(vocabulary)
    log_probs = torch.randn(9, 5, vocabulary, generator=generator)
    log_probs[0, 0, -1] = 9
    log_probs[1, 2, 64:80] += 9
    scores = torch.randn(9, 5, generator=generator)
    expected = (log_probs + scores[:, :, None]).flatten(1).topk(10)
    assert all(map(torch.equal, _top_k_by_blocks(log_probs, scores, 10), expected))


def test_grouped_keys_are_searched_as_their_repeats_are():
    model = ending_model(heads=4, key_heads=2)
    for source, limit, found in zip(
        SOURCES, LIMITS, search(model, SOURCES, LIMITS, 3), strict=True
    ):
        assert_same(found, plain_search(model, source, limit, 3))
