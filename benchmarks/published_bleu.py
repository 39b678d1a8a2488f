"""A model's BLEU on Multi30k's test2016, as papers give it and as sacreBLEU does.

    python benchmarks/published_bleu.py DATA MODEL

Papers score the data set's lower-cased, Moses-tokenised German.
"""

import sacrebleu
import sacremoses
from harness import make_parser, read_lines

import seqmill


def as_published(lines):
    """Return German lines lower-cased, normalised and tokenised by Moses' rules."""
    normaliser = sacremoses.MosesPunctNormalizer("de")
    tokenizer = sacremoses.MosesTokenizer("de")
    return [
        tokenizer.tokenize(normaliser.normalize(line.lower()), return_str=True) for line in lines
    ]


def main():
    """Translate the test set, and print its three scores."""
    parser = make_parser(__doc__, "multi30k")
    parser.add_argument("model", help="Translate with this run or model folder.")
    arguments = parser.parse_args()
    references = read_lines(arguments.data / "test2016.de")
    outputs = seqmill.load(arguments.model).generate(read_lines(arguments.data / "test2016.en"))
    tokenised = sacrebleu.corpus_bleu(
        as_published(outputs), [as_published(references)], tokenize="none", force=True
    ).score
    print(f"Lower-cased and tokenised: {tokenised:.2f}")
    print(f"Cased sacreBLEU: {sacrebleu.corpus_bleu(outputs, [references]).score:.2f}")
    print(f"chrF: {sacrebleu.corpus_chrf(outputs, [references]).score:.2f}")


if __name__ == "__main__":
    main()
