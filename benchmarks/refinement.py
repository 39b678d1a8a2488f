"""Mask-Predict's BLEU on test2016 and its latency at batch size 1, beside beam search's.

    python benchmarks/refinement.py DATA MASK_PREDICT_MODEL SEQ2SEQ_MODEL

Each tries five candidates. Latency is the median over the first hundred sentences, which each
contender translates in turn.
"""

import statistics
import time

import sacrebleu
from runs import parser_for

import seqmill

TIMED = 100


def main():
    parser = parser_for(__doc__)
    parser.add_argument("masked")
    parser.add_argument("plain")
    arguments = parser.parse_args()
    sources, references = (
        (arguments.data / f"test2016.{x}").read_text("utf-8").splitlines() for x in ("en", "de")
    )
    masked, plain = seqmill.load(arguments.masked), seqmill.load(arguments.plain)
    contenders = {f"Mask-Predict, --passes {n}": (masked, {"passes": n}) for n in (1, 4, 10)}
    contenders["beam search"] = plain, {}
    seconds = {name: [] for name in contenders}
    for line in sources[:TIMED]:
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
