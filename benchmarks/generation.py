"""Beam search on the reference shape, in turn with transformers and CTranslate2; and its memory.

    python benchmarks/generation.py DATA [--device cuda] [--rounds 3] [--only speed|memory]

Speed: one model of the reference shape, exported to each library, searches 320 lines of Multi30k
with beam 5, in batches of 32 like lengths, for exactly 16 steps. Tokenising is included.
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
BEAM = 5
BATCH = 32
STEPS = 16


def seqmill_translator(run, device, engine):
    """Return a function from lines to translations, which uses one of seqmill's engines."""
    import seqmill

    model = seqmill.load(run, device=device, engine=engine)
    length = STEPS - 1  # The last step scores the EOS token, which the others leave out.
    return partial(
        model.generate, beam=BEAM, batch_size=BATCH, min_length=length, max_length=length
    )


def transformers_translator(folder, device, tokenizer):
    """Return a function from lines to translations, which uses transformers' `generate`."""
    import transformers

    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder).to(device)

    def translate(lines):
        lines = sorted(lines, key=lambda line: len(tokenizer.tokenize(line)))
        outputs = []
        for start in range(0, len(lines), BATCH):
            inputs = tokenizer(lines[start : start + BATCH], padding=True, return_tensors="pt")
            ids = model.generate(
                **inputs.to(device), num_beams=BEAM, min_length=STEPS + 1, max_length=STEPS + 1
            )
            outputs += tokenizer.batch_decode(ids, skip_special_tokens=True)
        return outputs

    return translate


def ctranslate2_translator(folder, device, tokenizer):
    """Return a function from lines to translations, which calls CTranslate2 directly."""
    import ctranslate2
    import torch

    threads = torch.get_num_threads()
    workers = threads if device == "cpu" else 1
    translator = ctranslate2.Translator(folder, device, inter_threads=workers, intra_threads=1)
    torch.set_num_threads(threads)  # CTranslate2 shares OpenMP with torch, and has changed this.

    def translate(lines):
        results = translator.translate_batch(
            [tokenizer.tokenize(line) for line in lines],
            max_batch_size=BATCH,
            beam_size=BEAM,
            min_decoding_length=STEPS,
            max_decoding_length=STEPS,
        )
        return [tokenizer.convert_tokens_to_string(result.hypotheses[0]) for result in results]

    return translate


def contenders(folder, device):
    """Export `folder`/run, and return each contender's translating function by its name."""
    import transformers

    run = f"{folder}/run"
    for library in ("transformers", "ctranslate2"):
        command = [*SEQMILL, "export", run, "--to", library, "--out", f"{folder}/{library}"]
        subprocess.run(command, check=True, capture_output=True)
    transformers.logging.disable_progress_bar()
    tokenizer = transformers.AutoTokenizer.from_pretrained(f"{folder}/transformers")
    return {
        "seqmill": seqmill_translator(run, device, "seqmill"),
        "transformers": transformers_translator(f"{folder}/transformers", device, tokenizer),
        "CTranslate2": ctranslate2_translator(f"{folder}/ctranslate2", device, tokenizer),
        "--engine ctranslate2": seqmill_translator(run, device, "ctranslate2"),
        "--engine ctranslate2-int8": seqmill_translator(run, device, "ctranslate2-int8"),
    }


def compare(data, device, rounds):
    """Print each contender's sentences a second, and its ratio to CTranslate2's."""
    with tempfile.TemporaryDirectory() as folder:
        settings = translation_settings(data, folder) | REFERENCE.settings
        train(settings | {"out": f"{folder}/run", "train.steps": 1})
        translators = contenders(folder, device)
    lines = read_lines(data / "test2016.en")[:LINES]
    speeds = {name: [] for name in translators}
    for translate in translators.values():
        translate(lines[:BATCH])
    for _ in range(rounds):
        for name, translate in translators.items():
            started = time.perf_counter()
            outputs = translate(lines)
            speeds[name].append(len(outputs) / (time.perf_counter() - started))
    for name, values in speeds.items():
        ratios = [speed / peer for speed, peer in zip(values, speeds["CTranslate2"], strict=True)]
        median = statistics.median(values)
        print(f"{name:<26}{median:>5.0f} sentences/s, {median_and_range(ratios)} CTranslate2")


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
    arguments = parser.parse_args()
    if arguments.only != "speed":  # A child's peak starts from ours, so this goes before torch.
        with tempfile.TemporaryDirectory() as folder:
            measure_memory(arguments.data, folder)
    if arguments.only != "memory":
        compare(arguments.data, arguments.device, arguments.rounds)


if __name__ == "__main__":
    main()
