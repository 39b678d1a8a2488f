"""A run's validation metrics, beside those of a model that knows only how common each token is.

    python benchmarks/baselines.py RUN

RUN is a finished run of task=bert, causal_lm or elmo, and the working directory is the one that it
was trained in. The baseline counts the training tokens, and is scored on the same targets.
"""

import math
from pathlib import Path

import numpy as np
from harness import format_metrics, make_parser

import seqmill
from seqmill.training.setup.prepare import prepare
from seqmill.training.setup.request import merge_settings, read_request


def target_tokens(examples):
    """Return the id of every token that a split's examples ask the model to predict."""
    targets = []
    for ids in np.array_split(np.arange(len(examples)), len(examples) // 500 + 1):
        inputs = examples.batch(ids, None).inputs
        tokens = inputs.targets if hasattr(inputs, "targets") else inputs.target
        targets.append(tokens.flatten())  # ELMo has a row of them for each direction.
    return np.concatenate(targets)


def main():
    """Print the run's metrics, and then the baseline's."""
    parser = make_parser(__doc__)
    parser.add_argument("run", type=Path, help="Score the run in this folder.")
    run = parser.parse_args().run
    request = read_request(merge_settings(run / "recipe.yaml", None))
    prepared = prepare(request, run / "cache", None)
    last_stage = prepared.stages.stage_runs[-1]
    counts = np.bincount(target_tokens(last_stage.train), minlength=prepared.task.tokenizer.size)
    counts += 1  # No token may have a probability of zero.
    targets = target_tokens(last_stage.valid[""].examples)
    metrics = seqmill.load(run).evaluate()
    print(format_metrics(metrics))
    if "mlm_accuracy" in metrics:
        share = (targets == counts.argmax()).mean()
        print(f"The commonest token: {share:.4f}; {metrics['mlm_accuracy'] / share:.2f}x that")
    else:
        unigram = math.exp(-np.log(counts[targets] / counts.sum()).mean())
        print(f"A unigram model: {unigram:.1f}; {metrics['perplexity'] / unigram:.1%} of that")


if __name__ == "__main__":
    main()
