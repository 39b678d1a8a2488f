"""SongNet's measures for a plain language model, which knows a poem's tune but not its form.

    python benchmarks/verse.py MODEL POEMS

MODEL is a run of task=causal_lm on SongNet's poem lines, with data.document=line. It continues each
line of POEMS from its author and tune, sampling among the likeliest 32 tokens.
"""

import argparse
import json
from pathlib import Path

import seqmill
from seqmill.data.tokenizers.words import cut_text
from seqmill.tasks.songnet import measures


def verses(text):
    return [cut_text(verse, "characters") for verse in text.split("</s>") if verse.strip()]


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("model")
    parser.add_argument("poems", type=Path)
    arguments = parser.parse_args()
    lines = [line.partition("<s2>") for line in arguments.poems.read_text("utf-8").splitlines()]
    prompts = [head + mark for head, mark, _ in lines]
    found = seqmill.load(arguments.model).generate(prompts, sample=True, top_k=32, max_length=400)
    both = [*map(verses, found)], [verses(body) for *_, body in lines]
    scores = measures.f1("format", measures.format_overlap, *both)
    scores |= measures.f1("rhyme", measures.rhyme_overlap, *both)
    print(json.dumps(scores | measures.distinct(both[0])))


if __name__ == "__main__":
    main()
