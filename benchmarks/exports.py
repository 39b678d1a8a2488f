"""Greedy outputs of a Multi30k model on test2016, in seqmill and in the two other libraries.

    python benchmarks/exports.py DATA MODEL

Where a line differs, this prints how far apart seqmill puts the two tokens at the fork.
"""

import subprocess
import tempfile

import ctranslate2
import transformers
from harness import SEQMILL, make_parser, read_lines

import seqmill

BATCH = 50
MAX_LENGTH = 100


def with_transformers(folder, tokenizer, lines):
    """Yield each line's greedy translation by a model that was exported to transformers."""
    model = transformers.AutoModelForSeq2SeqLM.from_pretrained(folder)
    for start in range(0, len(lines), BATCH):
        inputs = tokenizer(lines[start : start + BATCH], padding=True, return_tensors="pt")
        ids = model.generate(**inputs, num_beams=1, early_stopping=False, max_length=MAX_LENGTH + 1)
        yield from tokenizer.batch_decode(ids, skip_special_tokens=True)


def with_ctranslate2(folder, tokenizer, lines):
    """Return each line's greedy translation by a model that was exported to CTranslate2."""
    results = ctranslate2.Translator(folder).translate_batch(
        [tokenizer.tokenize(line) for line in lines],
        max_batch_size=BATCH,
        beam_size=1,
        max_decoding_length=MAX_LENGTH,
    )
    return (tokenizer.convert_tokens_to_string(result.hypotheses[0]) for result in results)


def gap_at_fork(model, source, outputs):
    """Return the difference in nats between the first tokens at which two outputs part."""
    first, second = (scored.log_probs for scored in model.score([source] * 2, outputs))
    gaps = (abs(one - other) for one, other in zip(first, second, strict=False))
    return next((gap for gap in gaps if gap > 1e-6), 0)


def main():
    """Export the model to each library, and print the lines that it translates differently."""
    parser = make_parser(__doc__, "multi30k")
    parser.add_argument("model", help="Export this run or model folder.")
    arguments = parser.parse_args()
    lines = read_lines(arguments.data / "test2016.en")
    model = seqmill.load(arguments.model, device="cpu")
    expected = model.generate(lines, beam=1, max_length=MAX_LENGTH)
    transformers.logging.disable_progress_bar()
    translators = {"transformers": with_transformers, "ctranslate2": with_ctranslate2}
    with tempfile.TemporaryDirectory() as folder:
        for library, translate in translators.items():
            options = ["--to", library, "--out", f"{folder}/{library}"]
            subprocess.run([*SEQMILL, "export", arguments.model, *options], check=True)
            tokenizer = transformers.AutoTokenizer.from_pretrained(f"{folder}/transformers")
            outputs = translate(f"{folder}/{library}", tokenizer, lines)
            different = [
                (line, [original, exported])
                for line, original, exported in zip(lines, expected, outputs, strict=True)
                if original != exported
            ]
            same = len(lines) - len(different)
            print(f"{library}: {same:,} of {len(lines):,} lines are the same")
            for line, translations in different:
                print(f"  {gap_at_fork(model, line, translations):.1e} nats: {line}")


if __name__ == "__main__":
    main()
