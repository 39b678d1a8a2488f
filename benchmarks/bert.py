"""BERT pre-training speed in real tokens a second, in turn with transformers' Trainer.

    python benchmarks/bert.py DATA [--rounds 3] [--base]

DATA is the folder that holds sotu/. The model has 4 layers of width 256 and 8,000 pieces; or with
--base, it is google-bert/bert-base-uncased. Both sides get the same weights, the same pairs of 128
tokens, fresh masks, both losses, fused AdamW and fp32 on the CPU. No sequence needs padding.
"""

import contextlib
import io
import tempfile
from pathlib import Path

from runs import apart, clock, parser_for, spread, training_rows

LENGTH, WARM_UP = 128, 2
SMALL = {"tokenizer.vocab_size": 8000, "model.preset": "small", "train.batch_examples": 32}
BASE = {"model.init": "google-bert/bert-base-uncased", "train.batch_examples": 16}
# The Trainer's attention dropout, and the passes that it makes an update in.
TRAINERS = {
    "Trainer, BERT's own settings": (0.1, 1),
    "Trainer, no attention dropout": (0.0, 1),
    "Trainer, the same in 4 passes": (0.0, 4),
}


def ours(settings):
    import seqmill
    from seqmill.interop.export import export
    from seqmill.utils.messages import quiet

    with quiet():
        run = seqmill.train(settings)
        export(str(run.path), "transformers", run.path.with_name("stock"), False, None)
    rows = training_rows(run.path)[WARM_UP:]
    return sum(row["tokens"] for row in rows) / sum(row["seconds"] for row in rows)


def pairs_of(settings):
    """Whole-length pairs as seqmill makes them, without their masks."""
    import numpy as np

    from seqmill.training.setup.prepare import prepare
    from seqmill.training.setup.request import read_request
    from seqmill.utils.messages import quiet

    with quiet():
        examples = prepare(
            read_request(settings), Path(settings["data.cache"]), None
        ).stages.examples
    wanted = settings["train.steps"] * settings["train.batch_examples"]
    inputs = examples.batch(np.flatnonzero(examples.sizes == LENGTH)[:wanted], 1).inputs
    inputs.tokens[inputs.rows[: len(inputs.targets)]] = inputs.targets
    columns = inputs.tokens.view(-1, LENGTH), inputs.layout.segments.view(-1, LENGTH), inputs.labels
    names = "input_ids", "token_type_ids", "next_sentence_label"
    return [
        dict(zip(names, row, strict=True))
        for row in zip(*(x.tolist() for x in columns), strict=True)
    ]


def trainer(settings, pairs, attention_dropout, passes):
    import transformers as hf

    hf.logging.disable_progress_bar()
    folder, ends = Path(settings["out"]).with_name("stock"), []
    model = hf.BertForPreTraining.from_pretrained(
        folder, attention_probs_dropout_prob=attention_dropout
    )

    arguments = hf.TrainingArguments(
        output_dir=str(folder.with_name("trainer")),
        per_device_train_batch_size=settings["train.batch_examples"] // passes,
        gradient_accumulation_steps=passes,
        max_steps=settings["train.steps"],
        optim="adamw_torch_fused",
        use_cpu=True,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    collate = hf.DataCollatorForLanguageModeling(hf.AutoTokenizer.from_pretrained(folder))
    with contextlib.redirect_stdout(io.StringIO()):
        hf.Trainer(model, arguments, collate, pairs, callbacks=[clock(ends)]).train()
    tokens = (len(ends) - WARM_UP) * settings["train.batch_examples"] * LENGTH
    return tokens / (ends[-1] - ends[WARM_UP - 1])


def main():
    parser = parser_for(__doc__, "sotu")
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--base", action="store_true")
    arguments = parser.parse_args()
    ratios, pairs = {name: [] for name in TRAINERS}, None
    with tempfile.TemporaryDirectory() as folder:
        for number in range(1, arguments.rounds + 1):
            settings = (BASE if arguments.base else SMALL) | {
                "task": "bert",
                "out": f"{folder}/{number}/run",
                "data.train": str(arguments.data / "train.txt"),
                "data.cache": f"{folder}/cache",
                "data.max_length": LENGTH,
                "data.short_share": 0,
                "train.steps": WARM_UP + (3 if arguments.base else 10),
                "train.device": "cpu",
                "optim.name": "adamw",
                "log.every": 1,
            }
            pairs = pairs or apart(pairs_of, settings)
            rate = apart(ours, settings)
            print(f"Round {number}\n  {'seqmill':<32}{rate:>7,.0f} tokens/s", flush=True)
            for name, options in TRAINERS.items():
                theirs = apart(trainer, settings, pairs, *options)
                print(f"  {name:<32}{theirs:>7,.0f} tokens/s", flush=True)
                ratios[name].append(rate / theirs)
    for name, values in ratios.items():
        print(f"Against the {name}: {spread(values)}")
    if not arguments.base:
        print("The target is at least 2.5x")


if __name__ == "__main__":
    main()
