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

from runs import add_device, parser_for, spread, train, translation
from workloads import REFERENCE

LINES, BEAM, BATCH, STEPS = 320, 5, 32, 16
SEQMILL = [sys.executable, "-m", "seqmill"]


def contenders(folder, device):
    import ctranslate2
    import torch
    import transformers

    import seqmill
    from seqmill.utils.hardware import keeping_threads

    for library in ("transformers", "ctranslate2"):
        command = ["export", f"{folder}/run", "--to", library, "--out", f"{folder}/{library}"]
        subprocess.run([*SEQMILL, *command], check=True, capture_output=True)
    transformers.logging.disable_progress_bar()
    engines = ("seqmill", "ctranslate2", "ctranslate2-int8")
    ours = {x: seqmill.load(f"{folder}/run", device=device, engine=x) for x in engines}
    tokenizer = transformers.AutoTokenizer.from_pretrained(f"{folder}/transformers")
    stock = transformers.AutoModelForSeq2SeqLM.from_pretrained(f"{folder}/transformers").to(device)
    workers = torch.get_num_threads() if device == "cpu" else 1
    with keeping_threads():
        translator = ctranslate2.Translator(
            f"{folder}/ctranslate2", device, inter_threads=workers, intra_threads=1
        )

    def with_seqmill(engine, lines):
        length = STEPS - 1  # The last step scores the end marker, which the others leave out.
        return ours[engine].generate(
            lines, beam=BEAM, batch_size=BATCH, min_length=length, max_length=length
        )

    def with_transformers(lines):
        lines, outputs = sorted(lines, key=lambda line: len(tokenizer.tokenize(line))), []
        for start in range(0, len(lines), BATCH):
            inputs = tokenizer(lines[start : start + BATCH], padding=True, return_tensors="pt")
            ids = stock.generate(
                **inputs.to(device), num_beams=BEAM, min_length=STEPS + 1, max_length=STEPS + 1
            )
            outputs += tokenizer.batch_decode(ids, skip_special_tokens=True)
        return outputs

    def with_ctranslate2(lines):
        results = translator.translate_batch(
            [tokenizer.tokenize(line) for line in lines],
            max_batch_size=BATCH,
            beam_size=BEAM,
            min_decoding_length=STEPS,
            max_decoding_length=STEPS,
        )
        return [tokenizer.convert_tokens_to_string(result.hypotheses[0]) for result in results]

    return {
        "seqmill": partial(with_seqmill, "seqmill"),
        "transformers": with_transformers,
        "CTranslate2": with_ctranslate2,
        **{f"--engine {x}": partial(with_seqmill, x) for x in engines[1:]},
    }


def compare(data, device, rounds):
    with tempfile.TemporaryDirectory() as folder:
        settings = translation(data, folder) | REFERENCE.settings
        train(settings | {"out": f"{folder}/run", "train.steps": 1})
        runners = contenders(folder, device)
    lines = (data / "test2016.en").read_text("utf-8").splitlines()[:LINES]
    rates = {name: [] for name in runners}
    for run in runners.values():
        run(lines[:BATCH])
    for _ in range(rounds):
        for name, run in runners.items():
            started = time.perf_counter()
            rates[name].append(len(run(lines)) / (time.perf_counter() - started))
    for name, own in rates.items():
        ratios = [a / b for a, b in zip(own, rates["CTranslate2"], strict=True)]
        print(f"{name:<26}{statistics.median(own):>5.0f} sentences/s, {spread(ratios)} CTranslate2")


def memory(folder, arguments):
    """A small model and short greedy outputs, since what could grow is kept for each line."""
    small = {"model.layers": 1, "model.width": 32, "model.ffn": 32, "tokenizer.vocab_size": 1000}
    train(translation(arguments.data, folder) | small | {"out": f"{folder}/run", "train.steps": 1})
    for count in (1000, 10_000, 100_000):
        for side in ("en", "de"):
            lines = (arguments.data / f"train.{side}").read_bytes().splitlines()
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
    parser = parser_for(__doc__)
    add_device(parser)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--only", choices=["speed", "memory"])
    arguments = parser.parse_args()
    if arguments.only != "speed":  # A child's peak starts from ours, so this goes before torch.
        with tempfile.TemporaryDirectory() as folder:
            memory(folder, arguments)
    if arguments.only != "memory":
        compare(arguments.data, arguments.device, arguments.rounds)


if __name__ == "__main__":
    main()
