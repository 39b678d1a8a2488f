"""A run's validation metrics, beside those of a model that knows only how common each token is.

    python benchmarks/baselines.py RUN

RUN is a finished run of task=bert, causal_lm or elmo, and the working directory is the one that it
was trained in. The baseline counts the training tokens, and is scored on the same targets.
"""

import argparse
import math
from pathlib import Path

import numpy as np

import seqmill
from seqmill.training.setup.prepare import prepare
from seqmill.training.setup.request import merge_settings, read_request


def targets(examples):
    blocks = np.array_split(np.arange(len(examples)), len(examples) // 500 + 1)
    inputs = [examples.batch(ids, None).inputs for ids in blocks]
    each = [x.targets if hasattr(x, "targets") else x.target for x in inputs]
    return np.concatenate([x.flatten() for x in each])  # ELMo has some for each direction.


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("run", type=Path)
    run = parser.parse_args().run
    job = prepare(read_request(merge_settings(run / "recipe.yaml", None)), run / "cache", None)
    last, metrics = job.stages.stage_runs[-1], seqmill.load(run).evaluate()
    counts = np.bincount(targets(last.train), minlength=job.task.tokenizer.size) + 1
    wanted = targets(last.valid[""])
    print("  ".join(f"{name} {value:.4g}" for name, value in metrics.items()))
    if "mlm_accuracy" in metrics:
        share = (wanted == counts.argmax()).mean()
        print(f"The commonest token: {share:.4f}; {metrics['mlm_accuracy'] / share:.2f}x that")
    else:
        unigram = math.exp(-np.log(counts[wanted] / counts.sum()).mean())
        print(f"A unigram model: {unigram:.1f}; {metrics['perplexity'] / unigram:.1%} of that")


if __name__ == "__main__":
    main()
