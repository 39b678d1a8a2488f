"""Mask-Predict's BLEU on test2016 and its latency at batch size 1, beside beam search's.

    python benchmarks/refinement.py DATA MASK_PREDICT_MODEL SEQ2SEQ_MODEL

Each tries five candidates. Latency is the median over the first hundred sentences, which each
contender translates in turn.
"""

import statistics
import time

import sacrebleu
from harness import make_parser, read_lines

import seqmill

TIMED_SENTENCES = 100


def main():
    """Print each contender's BLEU and median latency."""
    parser = make_parser(__doc__, "multi30k")
    parser.add_argument("mask_predict", help="Use this model of task=mask_predict.")
    parser.add_argument("seq2seq", help="Use this model of task=seq2seq for beam search.")
    arguments = parser.parse_args()
    sources = read_lines(arguments.data / "test2016.en")
    references = read_lines(arguments.data / "test2016.de")
    mask_predict = seqmill.load(arguments.mask_predict)
    contenders = {
        f"Mask-Predict, --passes {passes}": (mask_predict, {"passes": passes})
        for passes in (1, 4, 10)
    }
    contenders["beam search"] = (seqmill.load(arguments.seq2seq), {})
    seconds = {name: [] for name in contenders}
    for line in sources[:TIMED_SENTENCES]:
        for name, (model, options) in contenders.items():
            started = time.perf_counter()
            model.generate([line], **options)
            seconds[name].append(time.perf_counter() - started)
    for name, (model, options) in contenders.items():
        bleu = sacrebleu.corpus_bleu(model.generate(sources, **options), [references]).score
        print(
            f"{name:<28}BLEU {bleu:5.1f}{1000 * statistics.median(seconds[name]):8.1f} ms",
            flush=True,
        )


if __name__ == "__main__":
    main()
