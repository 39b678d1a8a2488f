"""Beam search on the reference shape, in turn with transformers and CTranslate2; and its memory.

    python benchmarks/generation.py DATA [--device cuda] [--rounds 3] [--only speed|memory]
                                         [--model RUN] [--batch 32]

Speed: one model of the reference shape, exported to each library, searches 320 lines of Multi30k
with beam 5, in batches of 32 like lengths, for exactly 16 steps. Tokenising is included.
With `--model`, a trained English-German model does, and each library ends a line by its own rules.
With `--batch 1`, each of 20 lines has a call of its own.
CTranslate2, like seqmill, gives each core a batch of its own, which is its faster way.
Memory: the peak of `seqmill generate`, scoring against references, on 1,000 and 100,000 lines.
"""

import os
import statistics
import subprocess
import sys
import tempfile
import time
from functools import partial
from itertools import cycle, islice
from pathlib import Path
from typing import NamedTuple

from harness import (
    SEQMILL,
    add_device,
    add_rounds,
    make_parser,
    median_and_range,
    read_lines,
    train,
    translation_settings,
)
from workloads import REFERENCE

LINES = 320
SINGLE_LINES = 20
BEAM = 5
BATCH = 32
STEPS = 16
MOST_STEPS = 64  # This is the limit for a trained model.


class Search(NamedTuple):
    """The batch size, and the fewest and the most steps, that every contender is given."""

    batch: int
    fewest_steps: int
    most_steps: int


def seqmill_translator(run, device, engine, search):
    """Return a function from lines to translations, which uses one of seqmill's engines."""
    import seqmill

    model = seqmill.load(run, device=device, engine=engine)
    # The last step scores the EOS token, which the others leave out.
    lengths = {"min_length": search.fewest_steps - 1, "max_length": search.most_steps - 1}
    return partial(model.generate, beam=BEAM, batch_size=search.batch, **lengths)


def transformers_translator(folder, device, tokenizer, search):
    """Return a function from lines to translations, which uses transformers' `generate`."""
    import transformers

    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder).to(device)

    def translate(lines):
        lines = sorted(lines, key=lambda line: len(tokenizer.tokenize(line)))
        outputs = []
        lengths = {"min_new_tokens": search.fewest_steps, "max_new_tokens": search.most_steps}
        for start in range(0, len(lines), search.batch):
            batch = lines[start : start + search.batch]
            inputs = tokenizer(batch, padding=True, return_tensors="pt")
            ids = model.generate(**inputs.to(device), num_beams=BEAM, **lengths)
            outputs += tokenizer.batch_decode(ids, skip_special_tokens=True)
        return outputs

    return translate


def ctranslate2_translator(folder, device, tokenizer, search):
    """Return a function from lines to translations, which calls CTranslate2 directly."""
    import ctranslate2
    import torch

    threads = torch.get_num_threads()
    workers = threads if device == "cpu" and search.batch > 1 else 1
    each = threads // workers if device == "cpu" else 1
    translator = ctranslate2.Translator(folder, device, inter_threads=workers, intra_threads=each)
    torch.set_num_threads(threads)  # CTranslate2 shares OpenMP with torch, and has changed this.

    def translate(lines):
        results = translator.translate_batch(
            [tokenizer.tokenize(line) for line in lines],
            max_batch_size=search.batch,
            beam_size=BEAM,
            min_decoding_length=search.fewest_steps,
            max_decoding_length=search.most_steps,
        )
        return [tokenizer.convert_tokens_to_string(result.hypotheses[0]) for result in results]

    return translate


def contenders(run, folder, device, search):
    """Export a run to `folder`, and return each contender's translating function by its name."""
    import transformers

    for library in ("transformers", "ctranslate2"):
        command = [*SEQMILL, "export", run, "--to", library, "--out", f"{folder}/{library}"]
        subprocess.run(command, check=True, capture_output=True)
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(f"{folder}/transformers")
    ours = partial(seqmill_translator, run, device, search=search)
    peer = {"device": device, "tokenizer": tokenizer, "search": search}
    return {
        "seqmill": ours("seqmill"),
        "transformers": transformers_translator(f"{folder}/transformers", **peer),
        "CTranslate2": ctranslate2_translator(f"{folder}/ctranslate2", **peer),
        "--engine ctranslate2": ours("ctranslate2"),
        "--engine ctranslate2-int8": ours("ctranslate2-int8"),
    }


def compare(data, device, rounds, run=None, batch=BATCH):
    """Print each contender's sentences a second, and its ratio to CTranslate2's."""
    search = Search(batch, 2, MOST_STEPS) if run else Search(batch, STEPS, STEPS)
    with tempfile.TemporaryDirectory() as folder:
        if run is None:
            run = f"{folder}/run"
            settings = translation_settings(data, folder) | REFERENCE.settings
            train(settings | {"out": run, "train.steps": 1})
        translators = contenders(run, folder, device, search)
    lines = read_lines(data / "test2016.en")
    calls = [lines[:LINES]] if batch > 1 else [[line] for line in lines[:SINGLE_LINES]]
    speeds = {name: [] for name in translators}
    for translate in translators.values():
        translate(lines[:batch])
    for _ in range(rounds):
        for name, translate in translators.items():
            started = time.perf_counter()
            outputs = [output for call in calls for output in translate(call)]
            speeds[name].append(len(outputs) / (time.perf_counter() - started))
    for name, values in speeds.items():
        ratios = [speed / peer for speed, peer in zip(values, speeds["CTranslate2"], strict=True)]
        median = statistics.median(values)
        print(f"{name:<26}{median:>7.1f} sentences/s, {median_and_range(ratios)} CTranslate2")


def measure_memory(data, folder):
    """Print the peak memory of `seqmill generate` on ever more lines.

    The model is small and its outputs are short, since what could grow is kept for each line.
    """
    small = {"model.layers": 1, "model.width": 32, "model.ffn": 32, "tokenizer.vocab_size": 1000}
    train(translation_settings(data, folder) | small | {"out": f"{folder}/run", "train.steps": 1})
    for count in (1000, 10_000, 100_000):
        for side in ("en", "de"):
            lines = (data / f"train.{side}").read_bytes().splitlines()
            numbered = (
                b"%s %d\n" % (line, n) for n, line in enumerate(islice(cycle(lines), count))
            )
            Path(folder, side).write_bytes(b"".join(numbered))
        options = f"--input {folder}/en --reference {folder}/de --output {folder}/output --beam 1"
        command = [*SEQMILL, "generate", f"{folder}/run", *options.split(), "--max-length=16"]
        child = subprocess.Popen(command, stderr=subprocess.DEVNULL)
        _, status, usage = os.wait4(child.pid, 0)
        if status:
            sys.exit(f"{' '.join(command)} failed")
        megabytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
        print(f"{count:>7,} lines: {megabytes:.0f} MB", flush=True)


def main():
    """Measure memory and then speed, or only one of them."""
    parser = make_parser(__doc__, "multi30k")
    add_device(parser)
    add_rounds(parser)
    parser.add_argument("--only", choices=["speed", "memory"], help="Measure only this.")
    parser.add_argument("--model", help="Time this trained run, and not the reference shape.")
    parser.add_argument("--batch", type=int, default=BATCH, help="Lines in a batch.")
    arguments = parser.parse_args()
    if arguments.only != "speed":  # A child's peak starts from ours, so this goes before torch.
        with tempfile.TemporaryDirectory() as folder:
            measure_memory(arguments.data, folder)
    if arguments.only != "memory":
        compare(
            arguments.data, arguments.device, arguments.rounds, arguments.model, arguments.batch
        )


if __name__ == "__main__":
    main()
