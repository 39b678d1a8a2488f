"""BLEU and speed on Multi30k when eight sentences share a line, beside one sentence a line.

    python benchmarks/paragraphs.py DATA MODEL [--set val] [--split]

A sentence without a final stop is given one, for both. The outputs of single sentences are joined
in the same groups before they are scored, so that both scores have the same references.
"""

import statistics
import time

import sacrebleu
from harness import add_rounds, make_parser, median_and_range, quiet, read_lines

import seqmill

SENTENCES_IN_A_LINE = 8


def with_final_stop(sentence):
    """Return a sentence with a full stop at its end, unless it has a stop already."""
    sentence = sentence.strip()
    return sentence if sentence.rstrip("\"')").endswith((".", "!", "?")) else f"{sentence}."


def joined(sentences):
    """Return the lines that these sentences make, eight in each."""
    starts = range(0, len(sentences), SENTENCES_IN_A_LINE)
    return [" ".join(sentences[start : start + SENTENCES_IN_A_LINE]) for start in starts]


def timed(model, lines, **options):
    """Return a model's outputs for some lines, and the seconds that they took."""
    started = time.perf_counter()
    with quiet():
        outputs = model.generate(lines, **options)
    return outputs, time.perf_counter() - started


def main():
    """Print both BLEU scores, and the speed on paragraphs as a share of that on sentences."""
    parser = make_parser(__doc__, "multi30k")
    parser.add_argument("model", help="Use this model of English to German.")
    parser.add_argument("--set", default="test2016", help="Translate this set.")
    parser.add_argument(
        "--split", action="store_true", default=None, help="Split, whatever the model records."
    )
    add_rounds(parser)
    arguments = parser.parse_args()
    sentences = list(map(with_final_stop, read_lines(arguments.data / f"{arguments.set}.en")))
    references = joined(read_lines(arguments.data / f"{arguments.set}.de"))
    model = seqmill.load(arguments.model)
    timed(model, sentences[:SENTENCES_IN_A_LINE])
    sentence_seconds, speed_ratios = [], []
    for _ in range(arguments.rounds):
        by_sentence, seconds = timed(model, sentences, split=False)
        by_paragraph, paragraph_seconds = timed(model, joined(sentences), split=arguments.split)
        sentence_seconds.append(seconds)
        speed_ratios.append(seconds / paragraph_seconds)
    rate = len(sentences) / statistics.median(sentence_seconds)
    for name, outputs, speed in (
        ("one sentence a line", joined(by_sentence), f"{rate:.0f} sentences/s"),
        ("eight sentences a line", by_paragraph, median_and_range(speed_ratios)),
    ):
        print(f"{name:<24}BLEU {sacrebleu.corpus_bleu(outputs, [references]).score:5.2f}  {speed}")


if __name__ == "__main__":
    main()
