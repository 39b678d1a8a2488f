"""SongNet's measures for a plain language model, which knows a poem's tune but not its form.

    python benchmarks/verse.py MODEL POEMS

MODEL is a run of task=causal_lm on SongNet's poem lines, with data.document=line. It continues each
line of POEMS from its author and tune, sampling among the likeliest 32 tokens.
"""

import json
from pathlib import Path

from harness import make_parser

import seqmill
from seqmill.data.tokenizers.words import split_text
from seqmill.tasks.songnet import measures


def split_verses(text):
    """Return the characters of each verse of a poem."""
    return [split_text(verse, "characters") for verse in text.split("</s>") if verse.strip()]


def main():
    """Write a poem for each tune, and print the measures as JSON."""
    parser = make_parser(__doc__)
    parser.add_argument("model", help="Write with this run of task=causal_lm.")
    parser.add_argument("poems", type=Path, help="Take tunes and forms from these poems.")
    arguments = parser.parse_args()
    lines = [line.partition("<s2>") for line in arguments.poems.read_text("utf-8").splitlines()]
    prompts = [heading + separator for heading, separator, _ in lines]
    outputs = seqmill.load(arguments.model).generate(prompts, sample=True, top_k=32, max_length=400)
    poems = [split_verses(output) for output in outputs]
    references = [split_verses(body) for _, _, body in lines]
    scores = measures.f1("format", measures.format_overlap, poems, references)
    scores |= measures.f1("rhyme", measures.rhyme_overlap, poems, references)
    print(json.dumps(scores | measures.distinct(poems)))


if __name__ == "__main__":
    main()
