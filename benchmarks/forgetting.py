"""What a Multi30k model gains on a new domain by fine-tuning, and what it loses on its own.

    python benchmarks/forgetting.py DATA CORPUS MODEL [--split val] [--lines N]

CORPUS is a TSV file of English-German pairs with a header, and MODEL was trained on Multi30k. A
share of the corpus's distinct sources is set aside as an unseen test set. The model is fine-tuned
on the rest twice: with the defaults, and with Multi30k mixed in as docs/fine-tuning.md says.
"""

import random
import tempfile
from pathlib import Path

import sacrebleu
from harness import make_parser, quiet, read_lines

import seqmill

TEST_SHARE = 0.15
MIXED_TRAINING = {"train.steps": 100, "train.batch_tokens": 1024}
OLD_WEIGHT = 4


def split_corpus(corpus, train_file):
    """Write the pairs to train on as `train_file`, and return the others."""
    header, *rows = read_lines(corpus)
    references = dict(row.split("\t") for row in rows)
    sources = sorted(references)
    unseen = set(random.Random(0).sample(sources, round(TEST_SHARE * len(sources))))
    kept = [row for row in rows if row.split("\t")[0] not in unseen]
    train_file.write_text("".join(f"{row}\n" for row in (header, *kept)), "utf-8")
    return [(source, references[source]) for source in sorted(unseen)]


def bleu_and_chrf(model, pairs):
    """Return the BLEU and the chrF of a model's translations of these pairs' sources."""
    sources, references = map(list, zip(*pairs, strict=True))
    outputs = model.generate(sources)
    scorers = (sacrebleu.corpus_bleu, sacrebleu.corpus_chrf)
    return [scorer(outputs, [references]).score for scorer in scorers]


def fine_tunings(train_file, data):
    """Return the settings that distinguish the two ways to fine-tune, by name."""
    old = {"source": str(data / "train.en"), "target": str(data / "train.de")}
    corpora = [
        {"name": "new", "path": str(train_file), "weight": 1},
        {"name": "old", **old, "weight": OLD_WEIGHT},
    ]
    return {
        "The defaults": {"data.train": train_file},
        "With old data": {"data.train": corpora} | MIXED_TRAINING,
    }


def main():
    """Print both domains' scores at the start, and after each way to fine-tune."""
    parser = make_parser(__doc__, "multi30k")
    parser.add_argument("corpus", type=Path, help="Fine-tune on the pairs in this TSV file.")
    parser.add_argument("model", help="Start from this run or model folder.")
    parser.add_argument("--split", default="test2016", help="Score this split of Multi30k.")
    parser.add_argument("--lines", type=int, help="Score only this many of its lines.")
    arguments = parser.parse_args()
    sides = [read_lines(arguments.data / f"{arguments.split}.{side}") for side in ("en", "de")]
    old_pairs = list(zip(*sides, strict=True))[: arguments.lines]

    with tempfile.TemporaryDirectory() as folder:
        train_file = Path(folder, "train.tsv")
        new_pairs = split_corpus(arguments.corpus, train_file)
        print(f"{len(new_pairs)} unseen pairs of the new domain, and {len(old_pairs)} of the old")
        start_scores = None
        for name, settings in (
            {"The start": None} | fine_tunings(train_file, arguments.data)
        ).items():
            path = arguments.model
            with quiet():
                if settings:
                    run = {"task": "seq2seq", "model.init": path, "out": Path(folder, name)}
                    path = seqmill.train(run | settings).path
                model = seqmill.load(path)
                new_bleu, new_chrf = bleu_and_chrf(model, new_pairs)
                old_bleu, old_chrf = bleu_and_chrf(model, old_pairs)
            start_bleu, start_chrf = start_scores = start_scores or (old_bleu, old_chrf)
            print(
                f"{name}: new BLEU {new_bleu:.1f}, chrF {new_chrf:.1f}; "
                f"old BLEU {old_bleu:.1f} ({old_bleu - start_bleu:+.1f}), "
                f"chrF {old_chrf:.1f} ({old_chrf / start_chrf:.1%} of the start's)",
                flush=True,
            )


if __name__ == "__main__":
    main()
