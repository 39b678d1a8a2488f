"""A model's BLEU on Multi30k's test2016, as papers give it and as sacreBLEU does.

    python benchmarks/published_bleu.py DATA MODEL

Papers score the data set's lower-cased, Moses-tokenised German.
"""

import sacrebleu
import sacremoses
from runs import parser_for

import seqmill


def main():
    parser = parser_for(__doc__)
    parser.add_argument("model")
    arguments = parser.parse_args()
    sources, references = (
        (arguments.data / f"test2016.{x}").read_text("utf-8").splitlines() for x in ("en", "de")
    )
    outputs = seqmill.load(arguments.model).generate(sources)
    marks, words = sacremoses.MosesPunctNormalizer("de"), sacremoses.MosesTokenizer("de")
    ours, theirs = (
        [words.tokenize(marks.normalize(line.lower()), return_str=True) for line in lines]
        for lines in (outputs, references)
    )
    tokenised = sacrebleu.corpus_bleu(ours, [theirs], tokenize="none", force=True).score
    print(f"Lower-cased and tokenised: {tokenised:.2f}")
    print(f"Cased sacreBLEU: {sacrebleu.corpus_bleu(outputs, [references]).score:.2f}")
    print(f"chrF: {sacrebleu.corpus_chrf(outputs, [references]).score:.2f}")


if __name__ == "__main__":
    main()
