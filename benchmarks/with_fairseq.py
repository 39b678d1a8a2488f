"""fairseq 0.12.2, through its own commands."""

import json
import os
import re

from environments import python_of
from runs import timed_lines


def fairseq(tool, options, workload):
    """The lines that it prints, each with the seconds since it was started."""
    program, flags = ["-m", f"fairseq_cli.{tool}"], options.split()
    flags += ["--cpu" if workload.device == "cpu" else "--fp16"] * (tool != "preprocess")
    environment = os.environ | {"TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1"}
    return timed_lines([python_of("fairseq"), *program, *flags], environment)


def binarise(folder, workload, options=""):
    common = f"-s en -t de --joined-dictionary --workers 2 --destdir {folder}/bin"
    fairseq("preprocess", f"{common} --trainpref {folder}/train {options}", workload)


def train(folder, workload, options):
    """Each logged row, with the seconds since the launch."""
    depths = {"encoder": workload.layers, "decoder": workload.decoder_layers or workload.layers}
    shape = " ".join(
        f"--{side}-layers {layers} --{side}-embed-dim {workload.width} "
        f"--{side}-ffn-embed-dim {workload.ffn} --{side}-attention-heads {workload.heads} "
        f"--{side}-normalize-before"
        for side, layers in depths.items()
    )
    common = (
        f"{folder}/bin --arch transformer {shape} --share-all-embeddings "
        f"--dropout {workload.dropout} --optimizer adam --adam-betas (0.9,0.98) --clip-norm 1 "
        "--criterion label_smoothed_cross_entropy --label-smoothing 0.1 --disable-validation "
        f"--no-epoch-checkpoints --save-dir {folder}/fairseq --log-format json "
        "--distributed-world-size 1 --valid-subset train"
    )
    lines = fairseq("train", f"{common} {options}", workload)
    rows = [(at, re.search(r"train_inner \| (\{.*)", line)) for at, line in lines]
    return [(at, json.loads(row[1])) for at, row in rows if row]


def updates(folder, workload, count, pieces):
    """When each update ended, and its target tokens."""
    (folder / "dict.txt").write_text("".join(f"{piece} 1\n" for piece in pieces), "utf-8")
    binarise(folder, workload, f"--srcdict {folder}/dict.txt")
    # Its limit counts padding, so an eighth more gives about as many real tokens as ours.
    size = f"--max-tokens {workload.batch_tokens * 9 // 8 // workload.passes}"
    options = f"{size} --update-freq {workload.passes} --max-update {count} --lr 0.001"
    rows = train(folder, workload, f"{options} --log-interval 1 --no-save")
    return [(at, float(row["wpb"])) for at, row in rows]


def translate(data, folder, workload, test, steps, rate, warm_up):
    """From raw text to translations of `test`.en. The rate falls in a straight line to zero."""
    import sentencepiece

    sentencepiece.SentencePieceTrainer.train(
        input=[data / f"train.{side}" for side in ("en", "de")],
        model_prefix=f"{folder}/pieces",
        model_type="bpe",
        vocab_size=workload.vocabulary,
        character_coverage=1,
        minloglevel=2,
    )
    cutter = sentencepiece.SentencePieceProcessor(f"{folder}/pieces.model")
    for name in (f"{split}.{side}" for split in ("train", test) for side in ("en", "de")):
        pieces = cutter.encode((data / name).read_text("utf-8").split("\n")[:-1], out_type=str)
        (folder / name).write_text("".join(" ".join(row) + "\n" for row in pieces), "utf-8")
    binarise(folder, workload, f"--testpref {folder}/{test}")
    options = (
        f"--max-tokens {workload.batch_tokens} --required-batch-size-multiple 1 --lr {rate} "
        f"--lr-scheduler polynomial_decay --warmup-updates {round(warm_up * steps)} "
        f"--total-num-update {steps} --max-update {steps} --no-save-optimizer-state "
        "--weight-decay 0.1"
    )
    train(folder, workload, options)
    search = "--beam 5 --batch-size 64 --max-len-a 2 --max-len-b 10 --post-process sentencepiece"
    options = f"{folder}/bin --path {folder}/fairseq/checkpoint_last.pt {search}"
    lines = [
        line[2:].split("\t")
        for _, line in fairseq("generate", options, workload)
        if line[:2] == "H-"
    ]
    return [text for _, _, text in sorted(lines, key=lambda cells: int(cells[0]))]
