"""The vectors of real sentence-transformers models, in seqmill and in that library.

    python benchmarks/sentence_vectors.py [MODEL ...]

Each model embeds awkward lines, in one batch and one at a time. The exit status is 1 if a vector
differs by more than rounding.
"""

import sys

import numpy as np
from harness import make_parser
from sentence_transformers import SentenceTransformer

import seqmill

# Each model, with the prompt that its card asks for and its files do not declare.
PROMPTS = {
    "sentence-transformers/all-MiniLM-L6-v2": None,
    "sentence-transformers/paraphrase-multilingual-MiniLM-L12-v2": None,
    "sentence-transformers/all-mpnet-base-v2": None,
    "intfloat/e5-small-v2": "query: ",
}
LINES = [
    "A dog runs across the meadow.",
    "",
    "  Crème brûlée,\tÜBERGRÖSSE and İstanbul's ﬁne cafe\u0301  ",
    "東京は日本の首都です。北京是中国的首都。한국어 문장입니다.",
    "Москва — столица России. नमस्ते दुनिया. مرحبا بالعالم",
    "So happy 🙂👍🏽 with my family 👨‍👩‍👧!",
    "A title[SEP]its abstract </s> with <mask> and [MASK] typed in it",
    " ".join(f"In {1900 + n} the river rose by {n} inches, près de 東京." for n in range(60)),
]
TOLERANCE = 1e-4  # This is a share of a vector's length.


def largest_error(found, expected):
    """Return the largest distance between two lines' vectors, relative to the expected length."""
    return (np.linalg.norm(found - expected, axis=1) / np.linalg.norm(expected, axis=1)).max()


def compare(name):
    """Return seqmill's largest errors for one model, in a batch and line by line."""
    prompt = PROMPTS.get(name)
    expected = SentenceTransformer(name, device="cpu").encode(LINES, prompt=prompt)
    model = seqmill.load(name, device="cpu")
    alone = np.concatenate([model.embed([line], prompt=prompt) for line in LINES])
    together = model.embed(LINES, prompt=prompt)
    return largest_error(together, expected), largest_error(alone, expected)


def main():
    """Print each model's largest errors, and fail if one is above the tolerance."""
    parser = make_parser(__doc__)
    parser.add_argument("models", nargs="*", default=list(PROMPTS), help="Compare these models.")
    agrees = True
    for name in parser.parse_args().models:
        together, alone = compare(name)
        print(f"{name}: off by {together:.1e} in a batch, and by {alone:.1e} alone", flush=True)
        agrees &= together < TOLERANCE and alone < TOLERANCE
    sys.exit(0 if agrees else 1)


if __name__ == "__main__":
    main()
