"""Self-critical training (Rennie et al. 2017): a sample is rewarded for beating greedy search.

Both searches, and the pass that gives the sample's log-probability, run without dropout. Nothing is
forbidden to the sample, so it is drawn from the very distribution whose gradient is taken.
"""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, replace
from typing import Any

import numpy as np
import torch
from torch import Tensor

from seqmill.core.examples import Batch
from seqmill.core.task import Phase, Sums
from seqmill.data.sequences import Ids, Sequences
from seqmill.decode.beam import beam_search
from seqmill.decode.constraints import TokenHypothesis
from seqmill.decode.options import GenerationOptions
from seqmill.decode.sampling import sample
from seqmill.models.protocols import TokenModel
from seqmill.nn.batch import PackedBatch, PackedSequences
from seqmill.nn.layout import Layout
from seqmill.tasks.common.search import pack
from seqmill.tasks.seq2seq.evaluation import PairEvaluator
from seqmill.tasks.seq2seq.pairs import Pairs, ValidPairs, shifted_right
from seqmill.tasks.seq2seq.predictor import Seq2SeqPredictor
from seqmill.tasks.seq2seq.recipe import PairValidSection
from seqmill.tasks.seq2seq.rewards import Reward, reward_named
from seqmill.utils import rng
from seqmill.utils.hardware import Hardware

REWARD_METRICS = ("greedy_reward", "sampled_reward")
_SUMS_OVER_TOKENS = ("policy_loss", "mixed_loss")
_SUMS_OVER_PAIRS = (*REWARD_METRICS, "log_prob", "sampled_tokens", "sentence_policy")
_GREEDY = GenerationOptions(beam=1)
_SAMPLING = GenerationOptions(sample=True, min_length=0)


class SelfCriticalPairs(Pairs):
    """Training pairs whose batches also count the sums of the policy loss."""

    def batch(self, ids: Ids, key: int | None) -> Batch:
        """Pack these pairs, adding the token and pair counts that the policy's sums need."""
        batch = super().batch(ids, key)
        counts = batch.counts | dict.fromkeys(_SUMS_OVER_TOKENS, batch.counts["loss"])
        return Batch(batch.inputs, counts | dict.fromkeys(_SUMS_OVER_PAIRS, len(ids)))


@dataclass(frozen=True)
class SelfCritical:
    """An objective that adds a policy loss to a likelihood objective, which it wraps."""

    likelihood: Callable[[Any, PackedBatch], Sums]
    predictor_of: Callable[[Sequence[Any], Hardware], Seq2SeqPredictor]
    reward: Reward
    policy_share: float  # The policy loss's weight. The likelihood has the rest.

    def phase(self, per_sentence: bool) -> Phase:
        """Return the optimiser step, whose sums are divided by sentences or else by tokens."""
        names = ("sentence_loss", "sentence_policy") if per_sentence else ("loss", "policy_loss")
        objective = dict(zip(names, (1 - self.policy_share, self.policy_share), strict=True))
        return Phase(
            self.losses,
            objective,
            needs_whole_model="self-critical training decodes in each update",
        )

    def losses(self, model: Any, batch: PackedBatch) -> Sums:
        """Return the likelihood's sums, the policy loss, and the rewards."""
        sums = self.likelihood(model, batch)
        predictor = self.predictor_of([model], Hardware(batch.tokens.device, "fp32"))
        layout = batch.layout
        assert layout.dropout_keys is not None and batch.targets is not None
        keys = rng.mix(layout.dropout_keys[layout.bounds[:-1]].cpu().numpy(), "sample")
        outputs = greedy_and_sampled(predictor, batch, keys)

        offset = predictor.template(_GREEDY).target_offset
        rows = []
        targets = batch.targets.cpu().split(layout.bounds.diff().tolist())
        for target, hypotheses in zip(targets, outputs, strict=True):
            reference = predictor.detokenize(target[offset:-1].tolist(), _GREEDY)
            texts = [predictor.detokenize(hypothesis.tokens, _GREEDY) for hypothesis in hypotheses]
            rows.append([self.reward(text, reference) for text in texts])
        greedy_rewards, sampled_rewards = torch.tensor(rows).to(batch.tokens.device).unbind(1)

        samples = [sampled for _, sampled in outputs]
        log_probs = sequence_log_probs(predictor, batch, samples)
        policy = ((greedy_rewards - sampled_rewards) * log_probs).sum()
        return sums | {
            "policy_loss": policy,
            "sentence_policy": policy,
            "mixed_loss": (1 - self.policy_share) * sums["loss"] + self.policy_share * policy,
            "greedy_reward": greedy_rewards.sum(),
            "sampled_reward": sampled_rewards.sum(),
            "log_prob": log_probs.sum(),
            "sampled_tokens": log_probs.new_tensor(sum(len(s.log_probs) for s in samples)),
        }


class RewardEvaluator(PairEvaluator):
    """A `PairEvaluator` that adds the mean rewards of greedy outputs and of samples."""

    def __init__(self, pairs: ValidPairs, valid: PairValidSection, reward: str, beam: int) -> None:
        """Take the name in `loss.reward`. A reward of BLEU has the tokenizer of this set's BLEU."""
        super().__init__(pairs, valid, beam=beam)
        tokenizer = self.conventions.bleu_tokenizer
        self._reward = reward_named(reward, tokenizer)
        if valid.metric in REWARD_METRICS and reward == "bleu" and tokenizer != "13a":
            self.metric_variant = tokenizer
        if valid.metric in REWARD_METRICS and reward == "rougeL":
            self.metric_variant = "" if self.conventions.is_english else "unicode"

    def predict(self, predictor: Seq2SeqPredictor, ids: Ids) -> list[list[str]]:
        """Return the texts of each pair's best output, its greedy output and a sample."""
        predictions = super().predict(predictor, ids)
        batch = predictor.hardware.to_device(self.pairs.pack(ids, None))
        outputs = greedy_and_sampled(predictor, batch, rng.mix("valid", ids), self.options)
        for texts, hypotheses in zip(predictions, outputs, strict=True):
            texts += [predictor.detokenize(h.tokens, self.options) for h in hypotheses]
        return predictions

    def compute_metrics(self, outputs: list[list[str]]) -> dict[str, float]:
        """Return the text metrics, and the mean rewards, each by its pair's best reference."""
        metrics = super().compute_metrics(outputs)
        for column, name in enumerate(REWARD_METRICS, 1):
            texts = [prediction[column] for prediction in outputs]
            pairs = zip(texts, self.pairs.references, strict=True)
            rewards = [max(self._reward(text, x) for x in references) for text, references in pairs]
            metrics[name] = sum(rewards) / len(rewards)
        return metrics


def policy_metrics(means: dict[str, float]) -> dict[str, float]:
    """Return the figures to log from the means of `SelfCritical.losses`, or none without them."""
    if "policy_loss" not in means:
        return {}
    return {
        "loss": means["mixed_loss"],
        "likelihood_loss": means["loss"],
        **{name: means[name] for name in ("policy_loss", *REWARD_METRICS)},
        "sampled_log_prob": means["log_prob"] / means["sampled_tokens"],
    }


def greedy_and_sampled(
    predictor: Seq2SeqPredictor,
    batch: PackedBatch,
    keys: rng.Keys,
    options: GenerationOptions = _GREEDY,
) -> list[tuple[TokenHypothesis, TokenHypothesis]]:
    """Return the greedy output of each source, and a sample that its key decides.

    At its length limit a sample simply stops. Only the tags are taken from `options`.
    """
    (model,) = predictor.models
    device = batch.tokens.device
    template = predictor.template(options)
    source = _source_without_dropout(batch)
    lengths = source.layout.bounds.diff().cpu().numpy() - 1 - template.source_offset
    greedy = replace(predictor.constraints(lengths, options), options=_GREEDY)
    unconstrained = replace(greedy, options=_SAMPLING, banned=(), open_ended=True)
    prompts = pack([template.prompt] * len(lengths), predictor.hardware)
    with torch.no_grad(), _evaluation_mode(model):
        memory = model.encode(source)
        best = beam_search(model.start_decoding(memory, prompts), greedy, device)
        samples = sample(model.start_decoding(memory, prompts), unconstrained, keys, device)
    outputs = []
    for hypotheses, (sampled,), limit in zip(best, samples, greedy.limits, strict=True):
        # A model that gives NaN finds no hypothesis.
        first = hypotheses[0] if hypotheses else TokenHypothesis([], 0.0, [])
        outputs.append((first, sampled._replace(log_probs=sampled.log_probs[:limit])))
    return outputs


def sequence_log_probs(
    predictor: Seq2SeqPredictor, batch: PackedBatch, samples: list[TokenHypothesis]
) -> Tensor:
    """Return the `[samples]` log-probabilities of one sample for each source, with a gradient.

    Each sum is over as many tokens as the sample has `log_probs`.
    """
    (model,) = predictor.models
    template = predictor.template(_GREEDY)
    sequences = Sequences.of([sampled.tokens for sampled in samples])
    ids, lengths = sequences.pack(np.arange(len(samples)), template.eos, template.target_tag)
    targets, previous, layout, counts = predictor.hardware.to_device(
        (
            torch.from_numpy(ids),
            torch.from_numpy(shifted_right(ids, lengths, template.start)),
            Layout.of(lengths),
            torch.tensor([len(sampled.log_probs) for sampled in samples]),
        )
    )
    with _evaluation_mode(model):
        states = model(PackedBatch(previous, layout, _source_without_dropout(batch))).states
        token_log_probs = model.log_probs(states).gather(1, targets[:, None])[:, 0]
    positions = torch.arange(layout.longest, device=targets.device) - template.target_offset
    was_sampled = (positions >= 0) & (positions < counts[:, None])
    return (layout.grid(token_log_probs) * was_sampled).sum(1)


def _source_without_dropout(batch: PackedBatch) -> PackedSequences:
    """Return a batch's source without its dropout keys."""
    assert batch.source is not None
    return PackedSequences(batch.source.tokens, batch.source.layout._replace(dropout_keys=None))


@contextmanager
def _evaluation_mode(model: TokenModel) -> Iterator[None]:
    """Turn a model's dropout off. Having no keys is enough for ours, but not for transformers'."""
    was_training = model.training
    model.train(False)
    try:
        yield
    finally:
        model.train(was_training)
