"""Training speed on the reference workload, in turn with transformers' Trainer and a matmul.

    python benchmarks/training.py DATA [--rounds 3] [--updates 12]

DATA is the folder that holds multi30k/. The workload is Multi30k English to German with a joint
vocabulary of 8,000, 3+3 layers of width 256, AdamW, fp32 on the CPU, and about 4,096 target
tokens an update. Each contender runs in a process of its own. Only ratios within a round count.
"""

import argparse
import json
import os
import statistics
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from runs import clock, parser_for, training_rows, translation

LAYERS, WIDTH, HEADS, FFN, VOCABULARY, BATCH_TOKENS = 3, 256, 4, 1024, 8000, 4096
REFERENCE = {
    "tokenizer.vocab_size": VOCABULARY,
    "model.layers": LAYERS,
    "model.width": WIDTH,
    "model.heads": HEADS,
    "model.ffn": FFN,
    "model.dropout": 0.1,
    "train.batch_tokens": BATCH_TOKENS,
    "optim.name": "adamw",
}
WARM_UP = 2
# An update in one pass is the usual way. Four are faster, since each is then padded less.
TRAINER_PASSES = (1, 4)


def matmul(*_):
    """FLOP/s of a 2048 x 2048 x 2048 product: the median of three seconds' worth."""
    import torch

    a, b, out = torch.randn(3, 2048, 2048)
    seconds = []
    while sum(seconds) < 3:
        started = time.perf_counter()
        torch.mm(a, b, out=out)
        seconds.append(time.perf_counter() - started)
    return {"rate": 2 * 2048**3 / statistics.median(seconds)}


def seqmill(data, folder, updates, _):
    """Real target tokens a second, in an ordinary run from the raw text."""
    import seqmill

    own = {"out": folder / "run", "train.steps": WARM_UP + updates}
    rows = training_rows(seqmill.train(translation(data, folder) | REFERENCE | own).path)[WARM_UP:]
    return {"rate": sum(row["tokens"] for row in rows) / sum(row["seconds"] for row in rows)}


def trainer(data, folder, updates, passes):
    """The same for the same model and tokens in transformers; also the FLOPs of one token."""
    import transformers as hf

    file = str(folder / "run/model/tokenizer.json")
    tokenizer = hf.PreTrainedTokenizerFast(tokenizer_file=file, pad_token="<pad>")
    sources, targets = (
        [[*ids, 2] for ids in tokenizer(text.split("\n")[:-1])["input_ids"]]
        for text in ((data / name).read_text("utf-8") for name in ("train.en", "train.de"))
    )
    pairs = [
        {"input_ids": source, "labels": target}
        for source, target in zip(sources, targets, strict=True)
    ]
    source_tokens, target_tokens = (sum(map(len, side)) for side in (sources, targets))
    sentences = passes * round(BATCH_TOKENS * len(pairs) / target_tokens / passes)
    sizes = {"layers": LAYERS, "attention_heads": HEADS, "ffn_dim": FFN, "layerdrop": 0.0}
    model = hf.M2M100ForConditionalGeneration(
        hf.M2M100Config(
            vocab_size=VOCABULARY,
            d_model=WIDTH,
            dropout=0.1,
            attention_dropout=0.0,
            use_cache=False,
            **{f"{side}_{name}": n for side in ("encoder", "decoder") for name, n in sizes.items()},
        )
    )
    pad = hf.DataCollatorForSeq2Seq(tokenizer)
    order, ends = [], []

    def collate(examples):
        from transformers.models.m2m_100.modeling_m2m_100 import shift_tokens_right

        batch = pad(examples)
        batch["decoder_input_ids"] = shift_tokens_right(batch["labels"], 1, 2)
        return batch

    class Sampled(hf.Trainer):
        """Its epoch begins with the longest sentences, so take batches from all through it."""

        def _get_train_sampler(self, *arguments):
            whole = list(super()._get_train_sampler(*arguments))
            count, wanted = len(whole) // sentences, WARM_UP + updates
            starts = [(2 * n + 1) * count // (2 * updates) * sentences for n in range(updates)]
            starts = (starts[:WARM_UP] + starts)[:wanted]
            order[:] = [index for start in starts for index in whole[start : start + sentences]]
            return order

    arguments = hf.TrainingArguments(
        output_dir=str(folder / "trainer"),
        per_device_train_batch_size=sentences // passes,
        gradient_accumulation_steps=passes,
        train_sampling_strategy="group_by_length",
        max_steps=WARM_UP + updates,
        learning_rate=1e-3,
        label_smoothing_factor=0.1,
        optim="adamw_torch_fused",
        use_cpu=True,
        save_strategy="no",
        report_to="none",
        disable_tqdm=True,
    )
    Sampled(model, arguments, collate, pairs, callbacks=[clock(ends)]).train()
    tokens = sum(len(targets[index]) for index in order[WARM_UP * sentences :])

    # Six operations for each weight that a token meets. Attention's own products are not counted.
    per_source = LAYERS * (6 * WIDTH**2 + 2 * WIDTH * FFN)
    per_target = per_source + WIDTH * VOCABULARY
    flops = 6 * (per_source * source_tokens / target_tokens + per_target)
    return {"rate": tokens / (ends[-1] - ends[WARM_UP - 1]), "flops": flops}


def measure(contender, arguments, folder, passes=1):
    """Run one contender in a new process, and add that process's peak resident memory."""
    options = ["--updates", arguments.updates, "--only", contender.__name__, folder, passes]
    command = [sys.executable, __file__, arguments.data.parent, *map(str, options)]
    with tempfile.TemporaryFile("w+") as output:
        child = subprocess.Popen(command, stdout=output, stderr=output)
        _, status, usage = os.wait4(child.pid, 0)
        if status:
            output.seek(0)
            sys.exit(output.read())
    megabytes = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024) / 1e6
    return json.loads(Path(folder, "result.json").read_text()) | {"megabytes": megabytes}


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--updates", type=int, default=12, help="timed updates in each turn")
    parser.add_argument("--only", nargs=3, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.only:
        name, folder, passes = arguments.only
        contender = {f.__name__: f for f in (matmul, seqmill, trainer)}[name]
        result = contender(arguments.data, Path(folder), arguments.updates, int(passes))
        Path(folder, "result.json").write_text(json.dumps(result))
        return

    speedups, shares, memory = {n: [] for n in TRAINER_PASSES}, [], []
    for number in range(1, arguments.rounds + 1):
        with tempfile.TemporaryDirectory() as folder:
            before = measure(matmul, arguments, folder)["rate"]
            ours = measure(seqmill, arguments, folder)
            peak = (before + measure(matmul, arguments, folder)["rate"]) / 2
            theirs = {n: measure(trainer, arguments, folder, n) for n in TRAINER_PASSES}
        flops = theirs[1]["flops"]
        print(f"Round {number}: matmul {peak / 1e9:.0f} GFLOP/s; {flops / 1e6:.1f} MFLOP a token")
        results = {"seqmill": ours} | {f"Trainer, {n} x batch/{n}": x for n, x in theirs.items()}
        for name, result in results.items():
            print(
                f"  {name:<22}{result['rate']:>7,.0f} target tokens/s"
                f"{result['rate'] * flops / peak:>6.0%} of matmul{result['megabytes']:>7,.0f} MB",
                flush=True,
            )
        for passes, result in theirs.items():
            speedups[passes].append(ours["rate"] / result["rate"])
        shares.append(ours["rate"] * flops / peak)
        memory.append(ours["megabytes"])
    for name, values, form, target in (
        *(
            (f"Against the Trainer, {n} x batch/{n}", ratios, "{:.2f}x", "at least 2.5x")
            for n, ratios in speedups.items()
        ),
        ("Share of the matmul rate", shares, "{:.0%}", "at least 70%"),
        ("Peak memory", memory, "{:.0f} MB", "under 900 MB"),
    ):
        middle, low, high = (form.format(f(values)) for f in (statistics.median, min, max))
        print(f"{name}: {middle} (from {low} to {high}; the target is {target})")


if __name__ == "__main__":
    main()
