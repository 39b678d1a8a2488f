"""Hub models' outputs in seqmill, alone and in a batch, against transformers' own.

    python benchmarks/fidelity.py [MODEL ...]

seqmill is given no options. transformers is given only seqmill's length limit, where the model has
none of its own. The exit status is 1 if any output differs.
"""

import argparse
import sys

import transformers

import seqmill

ARTICLE = (
    "Zoë Müller opened a café in São Paulo on Monday, after ten years as a chef in 東京 (Tokyo). "
    "It serves crème brûlée and matcha 🍵, and it was full by noon. She plans a second one in May."
)
REQUESTS = [
    "translate English to German: The naïve café owner isn't here, is she?",
    "translate English to French: I love 東京 and 🙂.",
    f"summarize: {ARTICLE}",
]
PROMPTS = ["The capital of France is", "Zoë's café in São Paulo", "東京 is a city 🙂 where\nthe"]
LINES = {
    "facebook/bart-large-cnn": [ARTICLE, "The river rose overnight, and the bridge was closed."],
    "google-t5/t5-small": REQUESTS,
    "google/flan-t5-small": REQUESTS,
    "distilbert/distilgpt2": PROMPTS,
    "HuggingFaceTB/SmolLM2-135M-Instruct": PROMPTS,
}
CONTINUATION_TOKENS = 64


def with_transformers(name, lines):
    """Yield each line's output by transformers, which searches for one line at a time."""
    is_seq2seq = transformers.AutoConfig.from_pretrained(name).is_encoder_decoder
    kind = transformers.AutoModelForSeq2SeqLM if is_seq2seq else transformers.AutoModelForCausalLM
    model = kind.from_pretrained(name, dtype="float32")
    tokenizer = transformers.AutoTokenizer.from_pretrained(name)
    settings = model.generation_config
    for line in lines:
        inputs = tokenizer([line], return_tensors="pt")
        length = inputs["input_ids"].shape[1]
        limit = {"max_new_tokens": 2 * (length - 1) + 50 if is_seq2seq else CONTINUATION_TOKENS}
        has_limit = settings.max_length or settings.max_new_tokens
        (ids,) = model.generate(**inputs, **({} if has_limit else limit))
        yield tokenizer.decode(ids[0 if is_seq2seq else length :], skip_special_tokens=True)


def count_differences(name, lines):
    """Print each output of a model that is not transformers', and return how many there are."""
    expected = list(with_transformers(name, lines))
    model = seqmill.load(name)
    routes = {
        "in a batch": model.generate(lines),
        "alone": [model.generate([line])[0] for line in lines],
    }
    differences = 0
    for route, outputs in routes.items():
        for ours, theirs in zip(outputs, expected, strict=True):
            if ours != theirs:
                differences += 1
                print(f"  seqmill, {route}: {ours!r}\n  transformers: {theirs!r}")
    total = len(routes) * len(lines)
    print(f"{name}: {total - differences} of {total} outputs are the same", flush=True)
    return differences


def main():
    """Compare each model that is named, or else all five."""
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("models", nargs="*", default=list(LINES), metavar="MODEL")
    names = parser.parse_args().models
    differences = sum(count_differences(name, LINES.get(name, PROMPTS)) for name in names)
    sys.exit(differences > 0)


if __name__ == "__main__":
    main()
