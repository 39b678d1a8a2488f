"""Self-critical training: its gradient, its mixture and its rewards."""

import itertools
import json
import sys

import numpy as np
import pytest
import sacrebleu
import torch
from hypothesis import given
from hypothesis import strategies as st
from rouge_score.rouge_scorer import RougeScorer
from support import (
    final_states,
    first_gradient,
    gradient,
    job_for,
    newest_checkpoint,
    pack,
    random_transformer,
    relative_error,
    rows,
    toy_recipe,
    with_start,
)

import seqmill
from seqmill.data.sequences import Sequences
from seqmill.data.tokenizers.words import WordTokenizer
from seqmill.recipe.sources import from_mapping
from seqmill.tasks.seq2seq.pairs import Pairs
from seqmill.tasks.seq2seq.recipe import Seq2SeqRecipe
from seqmill.tasks.seq2seq.rewards import reward_named, rouge_l
from seqmill.tasks.seq2seq.self_critical import SelfCritical
from seqmill.tasks.seq2seq.settings import Seq2SeqSettings
from seqmill.tasks.seq2seq.task import Seq2Seq
from seqmill.tasks.seq2seq.template import PairTemplate
from seqmill.training.checkpoints import read_checkpoint
from seqmill.training.setup import resume


@pytest.fixture
def recipe(tmp_path):
    return with_start(toy_recipe(tmp_path))


def test_the_mean_policy_gradient_is_that_of_the_expected_reward():
    """Five ids and at most two of them: 21 outputs. Dropout is on, and must have no part."""
    words, count, limit = WordTokenizer(["<s>", "</s>", "<unk>"], "ab", "spaces"), 6000, 2
    model = random_transformer(vocab_size=5, encoder_layers=1, decoder_layers=1).float().train()
    with torch.no_grad():
        model.embedding.weight *= 0.5
    settings = Seq2SeqSettings(
        transformer=model.config, smoothing=0, length_ratio=0, length_slack=limit
    )
    task, template = Seq2Seq(settings.model_dump(), words), PairTemplate(words.eos, words.eos)
    columns = [Sequences.of([ids] * count) for ids in ([3, 4], [4, 3])]
    inputs = Pairs(columns, np.arange(count), [template]).batch(np.arange(count), 1).inputs
    sums = SelfCritical(task.losses, task.predictor, rouge_l, 1.0).losses(model, inputs)
    (sums["policy_loss"] / count).backward()
    found = gradient(model)

    model.zero_grad()
    total = expected = 0
    for size in range(limit + 1):
        for ids in itertools.product([0, 2, 3, 4], repeat=size):
            targets = torch.tensor([*ids, words.eos][:limit])[:, None]
            states = final_states(
                model, pack([[words.eos, *ids][:limit]]), pack([[3, 4, words.eos]])
            )
            chance = model.log_probs(states).gather(1, targets).sum().exp()
            total, expected = (
                total + chance.item(),
                expected + chance * rouge_l(words.decode(ids), "b a"),
            )
    (-expected).backward()
    assert total == pytest.approx(1) and sums["sampled_reward"] / count == pytest.approx(
        expected.item(), abs=0.015
    )
    assert relative_error(found, gradient(model)) < 0.08


@pytest.mark.parametrize("per", ["token", "sentence"])
def test_the_weight_is_the_real_mixture(recipe, per):
    recipe |= {"loss.reward": "chrf", "loss.per": per}
    likelihood, mixed, policy = (
        first_gradient(recipe | {"loss.policy": x})[1] for x in (0, 0.75, 1)
    )
    assert (
        torch.equal(likelihood, first_gradient(recipe | {"loss.reward": None})[1]) and policy.any()
    )
    assert relative_error(mixed, 0.25 * likelihood + 0.75 * policy) < 1e-5


def test_the_logs_have_the_three_losses_and_both_rewards(recipe):
    run = seqmill.train(recipe, {"loss.reward": "chrf", "loss.policy": 0.9, "train.steps": 1})
    (row,) = rows(run.path, "train")
    assert row["loss"] == pytest.approx(0.1 * row["likelihood_loss"] + 0.9 * row["policy_loss"])
    assert -8 < row["sampled_log_prob"] < -3 and 0 < row["sampled_reward"] != row["greedy_reward"]
    assert seqmill.load(run.path / "model").evaluate(
        {k: x for k, x in recipe.items() if "valid" in k}
    ) == pytest.approx(run.metrics)
    assert {"greedy_reward", "sampled_reward"} < run.metrics.keys()


@pytest.fixture
def own_reward(recipe, tmp_path, monkeypatch):
    (tmp_path / "mine.py").write_text(
        "def letters(output, reference):\n    return min(output.count('n'), 3)\n"
        "def broken(output, reference):\n    return None\n"
    )
    monkeypatch.syspath_prepend(tmp_path)
    yield recipe | {"loss.reward": "mine:letters", "data.max_length": 10}
    sys.modules.pop("mine", None)


def test_it_learns_what_the_users_function_rewards(own_reward):
    settings = {"loss.policy": 1, "optim.lr": 0.05, "train.steps": 60, "train.batch_tokens": 300}
    run = seqmill.train(own_reward | settings, {"valid.metric": "sampled_reward", "valid.at": 1})
    assert (
        rows(run.path, "valid")[0]["sampled_reward"] < 1.5 and run.metrics["sampled_reward"] > 2.5
    )
    with pytest.raises(seqmill.TrainingError, match="mine:broken gave None"):
        seqmill.train(
            own_reward, {"loss.reward": "mine:broken", "out": run.path.with_name("other")}
        )


def test_no_file_of_a_run_gets_a_reward_imported(own_reward):
    run = seqmill.train(own_reward, {"train.steps": 1}).path
    del sys.modules["mine"]
    assert "greedy_reward" not in seqmill.load(run).evaluate() and "mine" not in sys.modules
    assert "mine" not in json.dumps(json.loads((run / "model/config.json").read_text()))
    forged = read_checkpoint(newest_checkpoint(run)).identity.model_copy(update={"given": []})
    assert "loss.reward" not in resume.inherit(from_mapping({}), Seq2SeqRecipe, forged)
    assert "greedy_reward" in seqmill.load(run).evaluate({"loss.reward": "mine:letters"})


@given(*[st.lists(st.sampled_from(["a", "B", "cd", "b,", "7"]), max_size=12).map(" ".join)] * 2)
def test_the_rewards_are_the_libraries(output, reference):
    assert rouge_l(output, reference) == pytest.approx(
        RougeScorer(["rougeL"]).score(reference, output)["rougeL"].fmeasure
    )
    for name in ("bleu", "chrf"):
        assert reward_named(name)(output, reference) * 100 == pytest.approx(
            getattr(sacrebleu, f"sentence_{name}")(output, [reference]).score
        )
    assert rouge_l("Über 山水", "über 水") == 0.8


@pytest.mark.parametrize(
    ("settings", "message"),
    [
        ({"loss.reward": "rougel"}, "did you mean rougeL"),
        ({"loss.reward": "nowhere:f"}, "loss.reward=nowhere:f: No module"),
        ({"loss.reward": "os.path:basename"}, "not a function of an output and its reference"),
        ({"loss.policy": 0.5}, "needs loss.reward"),
        ({"valid.metric": "greedy_reward"}, "needs loss.reward"),
    ],
)
def test_what_cannot_be_used_is_refused(recipe, settings, message):
    with pytest.raises(seqmill.InputError, match=message):
        job_for(recipe | settings)
