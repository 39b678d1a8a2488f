"""The search that each kind of model does when no option says otherwise."""

from pathlib import Path

import pytest

import seqmill

STORED = Path(__file__).parents[1] / "stored/format-1"
PROMPTS = ["one two three", "fünf é"]
TEMPLATES = ["_ _ one,</s>_ _ _."]


def test_a_language_model_is_greedy_unless_it_must_find_several_outputs():
    model = seqmill.load(STORED / "causal_lm/run")

    def search(**options):
        return model.search(PROMPTS, max_length=6, **options)

    assert search() == search(beam=1) != search(beam=5)
    assert search(nbest=2) == search(nbest=2, beam=5)
    assert search(mbr=True) == search(mbr=True, beam=5)
    with pytest.raises(seqmill.InputError, match=r"nbest \(2\) cannot be larger than beam \(1\)"):
        search(nbest=2, beam=1)


def test_songnet_samples_unless_it_is_given_a_beam():
    model = seqmill.load(STORED / "songnet/run")
    sampled = model.search(TEMPLATES)
    assert sampled == model.search(TEMPLATES, sample=True, top_k=32)
    assert sampled != model.search(TEMPLATES, seed=2)
    searched = model.search(TEMPLATES, beam=5)
    assert sampled != searched == model.search(TEMPLATES, sample=False)


def test_a_translator_searches_with_a_beam_of_five():
    model = seqmill.load(STORED / "seq2seq/run")
    assert model.search(PROMPTS, nbest=5) == model.search(PROMPTS, nbest=5, beam=5)
    assert model.search(PROMPTS) == model.search(PROMPTS, beam=5) != model.search(PROMPTS, beam=1)
