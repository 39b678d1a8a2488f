"""Greedy outputs of a Multi30k model on test2016, in seqmill and in the two other libraries.

    python benchmarks/exports.py DATA MODEL

Where a line differs, this prints how far apart seqmill puts the two tokens at the fork.
"""

import subprocess
import sys
import tempfile

import ctranslate2
import transformers
from runs import parser_for

import seqmill

BATCH, LIMIT = 50, 100


def with_transformers(folder, tokenizer, lines):
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
    for start in range(0, len(lines), BATCH):
        inputs = tokenizer(lines[start : start + BATCH], padding=True, return_tensors="pt")
        ids = model.generate(**inputs, num_beams=1, early_stopping=False, max_length=LIMIT + 1)
        yield from tokenizer.batch_decode(ids, skip_special_tokens=True)


def with_ctranslate2(folder, tokenizer, lines):
    results = ctranslate2.Translator(folder).translate_batch(
        [*map(tokenizer.tokenize, lines)],
        max_batch_size=BATCH,
        beam_size=1,
        max_decoding_length=LIMIT,
    )
    return (tokenizer.convert_tokens_to_string(result.hypotheses[0]) for result in results)


def main():
    parser = parser_for(__doc__)
    parser.add_argument("model", help="a run or model folder")
    arguments = parser.parse_args()
    lines = (arguments.data / "test2016.en").read_text("utf-8").splitlines()
    model = seqmill.load(arguments.model, device="cpu")
    ours = model.generate(lines, beam=1, max_length=LIMIT)
    transformers.logging.disable_progress_bar()
    with tempfile.TemporaryDirectory() as folder:
        for library, run in (
            ("transformers", with_transformers),
            ("ctranslate2", with_ctranslate2),
        ):
            options = ["--to", library, "--out", f"{folder}/{library}"]
            command = [sys.executable, "-m", "seqmill", "export", arguments.model, *options]
            subprocess.run(command, check=True)
            tokenizer = transformers.AutoTokenizer.from_pretrained(f"{folder}/transformers")
            rows = zip(lines, ours, run(f"{folder}/{library}", tokenizer, lines), strict=True)
            different = [row for row in rows if row[1] != row[2]]
            print(
                f"{library}: {len(lines) - len(different):,} of {len(lines):,} lines are the same"
            )
            for line, *outputs in different:
                first, second = (item.log_probs for item in model.score([line] * 2, outputs))
                gaps = (abs(a - b) for a, b in zip(first, second, strict=False))
                print(f"  {next((gap for gap in gaps if gap > 1e-6), 0):.1e} nats: {line}")


if __name__ == "__main__":
    main()
