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

from harness import (
    SEQMILL,
    add_rounds,
    in_new_process,
    make_parser,
    median_and_range,
    quiet,
    timed_lines,
    tokens_per_second,
    training_rows,
    update_clock,
)

LENGTH = 128
WARM_UP = 2  # These first updates are not timed.
SMALL = {"tokenizer.vocab_size": 8000, "model.preset": "small", "train.batch_examples": 32}
BASE = {"model.init": "google-bert/bert-base-uncased", "train.batch_examples": 16}
# Each of the Trainer's set-ups has an attention dropout and a number of micro-batches an update.
TRAINERS = {
    "Trainer, BERT's own settings": (0.1, 1),
    "Trainer, no attention dropout": (0.0, 1),
    "Trainer, the same in 4 passes": (0.0, 4),
}


def exported_folder(settings):
    """Return where a run's model is exported to for the Trainer."""
    return Path(settings["out"]).with_name("exported")


def seqmill_speed(settings):
    """Train with seqmill, export the model, and return the tokens a second."""
    import seqmill

    with quiet():
        run = seqmill.train(settings)
    options = ["--to", "transformers", "--out", exported_folder(settings)]
    timed_lines([*SEQMILL, "export", run.path, *options])
    return tokens_per_second(training_rows(run.path)[WARM_UP:])


def unmasked_pairs(settings):
    """Return enough of seqmill's whole-length sentence pairs for a run, as the Trainer's rows."""
    import numpy as np

    from seqmill.training.setup.prepare import prepare
    from seqmill.training.setup.request import read_request

    with quiet():
        prepared = prepare(read_request(settings), Path(settings["data.cache"]), None)
    examples = prepared.stages.examples
    count = settings["train.steps"] * settings["train.batch_examples"]
    inputs = examples.batch(np.flatnonzero(examples.sizes == LENGTH)[:count], 1).inputs
    inputs.tokens[inputs.rows[: len(inputs.targets)]] = inputs.targets
    tokens = inputs.tokens.view(-1, LENGTH).tolist()
    segments = inputs.layout.segments.view(-1, LENGTH).tolist()
    return [
        {"input_ids": ids, "token_type_ids": types, "next_sentence_label": label}
        for ids, types, label in zip(tokens, segments, inputs.labels.tolist(), strict=True)
    ]


def trainer_speed(settings, pairs, attention_dropout, micro_batches):
    """Train the exported model with transformers' Trainer, and return the tokens a second."""
    import transformers as hf

    hf.logging.disable_progress_bar()
    folder = exported_folder(settings)
    model = hf.BertForPreTraining.from_pretrained(
        folder, attention_probs_dropout_prob=attention_dropout
    )
    arguments = hf.TrainingArguments(
        output_dir=str(folder.with_name("trainer")),
        per_device_train_batch_size=settings["train.batch_examples"] // micro_batches,
        gradient_accumulation_steps=micro_batches,
        max_steps=settings["train.steps"],
        optim="adamw_torch_fused",
        use_cpu=True,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    collate = hf.DataCollatorForLanguageModeling(hf.AutoTokenizer.from_pretrained(folder))
    end_times = []
    with contextlib.redirect_stdout(io.StringIO()):
        hf.Trainer(model, arguments, collate, pairs, callbacks=[update_clock(end_times)]).train()
    tokens = (len(end_times) - WARM_UP) * settings["train.batch_examples"] * LENGTH
    return tokens / (end_times[-1] - end_times[WARM_UP - 1])


def main():
    """Print each round's speeds, and then seqmill's lead over each of the Trainer's set-ups."""
    parser = make_parser(__doc__, "sotu")
    add_rounds(parser)
    parser.add_argument("--base", action="store_true", help="Train BERT-base instead.")
    arguments = parser.parse_args()
    ratios = {name: [] for name in TRAINERS}
    pairs = None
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
            if pairs is None:
                pairs = in_new_process(unmasked_pairs, settings)
            speed = in_new_process(seqmill_speed, settings)
            print(f"Round {number}\n  {'seqmill':<32}{speed:>7,.0f} tokens/s", flush=True)
            for name, options in TRAINERS.items():
                peer_speed = in_new_process(trainer_speed, settings, pairs, *options)
                print(f"  {name:<32}{peer_speed:>7,.0f} tokens/s", flush=True)
                ratios[name].append(speed / peer_speed)
    for name, values in ratios.items():
        print(f"Against the {name}: {median_and_range(values)}")
    if not arguments.base:
        print("The target is at least 2.5x")


if __name__ == "__main__":
    main()
