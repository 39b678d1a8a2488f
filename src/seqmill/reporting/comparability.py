"""The rules for which runs have a score to be ranked by, and which scores can be compared."""

from seqmill.reporting.curves import label_metric
from seqmill.reporting.entries import Entry
from seqmill.reporting.summary import RunSummary

_PER_TOKEN = ("loss", "nll", "perplexity", "mlm_accuracy")  # These are the endings of metrics.
_KEYS_BESIDE_THE_DATA = ("seed", "model.", "train.", "optim.", "parallel.", "checkpoint.", "log.")
# These are the beginnings of keys that change what is predicted for a token, or what is summed.
_KEYS_OF_TOKENS = ("task", "mask.")
_KEYS_OF_THE_LOSS = ("loss.smoothing", "loss.next_sentence", "loss.length")


def may_change_data(key: str) -> bool:
    """Return whether a key could have a say in a run's examples, or in their tokens."""
    return key == "model.init" or not key.startswith(_KEYS_BESIDE_THE_DATA)


def why_unranked(entry: Entry) -> str | None:
    """Return a phrase that says why a run has no rank, or None if it may have one."""
    run = entry.run
    if run.state == "failed":
        return f"failed: {run.reason}"
    if run.state != "finished":
        return f"{run.state} at update {run.step:,}" if run.step else run.state
    if entry.is_lengthened:
        return "trained for longer"
    if run.metric not in run.metrics:
        return "finished without a validation score"
    if run.conditions is None:
        return "finished, with no record of its validation data"
    if run.conditions.higher_is_better is None:
        return "finished, with no metric that says which model is best"
    return None


def why_incomparable(run: RunSummary, other: RunSummary) -> str | None:
    """Return a clause that says why a run's score cannot be set against another's, or None."""
    assert run.conditions is not None and other.conditions is not None
    ours, theirs = run.conditions, other.conditions
    metric = label_metric(run.metric)
    if (run.metric, ours.higher_is_better) != (other.metric, theirs.higher_is_better):
        return f"its best models were chosen by {metric}, and not {label_metric(other.metric)}"
    is_per_token = run.metric.endswith(_PER_TOKEN)
    if is_per_token and len({run.tokenizer, other.tokenizer} - {None}) > 1:
        return f"it has another tokenizer, and its {run.metric} is per token"
    # Texts that were saved in two ways have the same tokens, and two tokenizers the same texts.
    has_same_texts = ours.valid_texts is not None and ours.valid_texts == theirs.valid_texts
    if not has_same_texts and ours.data.get("data.valid") != theirs.data.get("data.valid"):
        return "it was validated on other data"
    if ours.metric_variants != theirs.metric_variants:
        return f"its {metric} divides text into tokens in another way"
    keys: tuple[str, ...] = ("valid.max_examples",)
    keys += _KEYS_OF_TOKENS if is_per_token else ()
    keys += _KEYS_OF_THE_LOSS if run.metric == "loss" else ()
    for key in run.settings | other.settings:
        if key.startswith(keys) and run.settings.get(key) != other.settings.get(key):
            return f"it has another {key}, which changes what {run.metric} measures"
    return None
