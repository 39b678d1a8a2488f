"""Training and translating with fairseq 0.12.2, through its own commands."""

import json
import os
import re

from environments import HOME, INSTALLS, python_of
from harness import read_lines, timed_lines


def is_installed():
    """Return whether fairseq's environment is ready, so that using it will download nothing."""
    marker = HOME / "fairseq/installed"
    return marker.exists() and marker.read_text() == str(INSTALLS["fairseq"])


def fairseq(tool, options, workload):
    """Run one of fairseq's tools, and return its lines with the seconds since its launch."""
    flags = options.split()
    if tool != "preprocess":
        flags.append("--cpu" if workload.device == "cpu" else "--fp16")
    environment = os.environ | {"TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1"}
    return timed_lines([python_of("fairseq"), "-m", f"fairseq_cli.{tool}", *flags], environment)


def binarise(folder, workload, options=""):
    """Turn the tokenised training files in `folder` into fairseq's `folder`/bin."""
    common = f"-s en -t de --joined-dictionary --workers 2 --destdir {folder}/bin"
    fairseq("preprocess", f"{common} --trainpref {folder}/train {options}", workload)


def train(folder, workload, options):
    """Train on `folder`/bin, and return each logged row with the seconds since the launch."""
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
    rows = []
    for seconds, line in fairseq("train", f"{common} {options}", workload):
        if match := re.search(r"train_inner \| (\{.*)", line):
            rows.append((seconds, json.loads(match[1])))
    return rows


def time_updates(folder, workload, count, pieces):
    """Train, and return when each update ended and its target tokens."""
    if not (folder / "bin").exists():
        (folder / "dict.txt").write_text("".join(f"{piece} 1\n" for piece in pieces), "utf-8")
        binarise(folder, workload, f"--srcdict {folder}/dict.txt")
    # Its limit counts padding, so an eighth more gives about as many real tokens as seqmill's.
    size = f"--max-tokens {workload.batch_tokens * 9 // 8 // workload.micro_batches}"
    options = f"{size} --update-freq {workload.micro_batches} --max-update {count} --lr 0.001"
    rows = train(folder, workload, f"{options} --log-interval 1 --no-save")
    return [(seconds, float(row["wpb"])) for seconds, row in rows]


def tokenise(data, folder, split):
    """Write a split's two files into `folder`, as the pieces of the vocabulary that is there."""
    import sentencepiece

    tokenizer = sentencepiece.SentencePieceProcessor(f"{folder}/pieces.model")
    for name in (f"{split}.en", f"{split}.de"):
        pieces = tokenizer.encode(read_lines(data / name), out_type=str)
        (folder / name).write_text("".join(" ".join(row) + "\n" for row in pieces), "utf-8")


def translate(data, folder, workload, test, steps, learning_rate, warm_up_share):
    """Train from raw text, and return the translations of `test`.en.

    After the warm-up, the learning rate falls in a straight line to zero.
    """
    import sentencepiece

    sentencepiece.SentencePieceTrainer.train(
        input=[data / f"train.{side}" for side in ("en", "de")],
        model_prefix=f"{folder}/pieces",
        model_type="bpe",
        vocab_size=workload.vocabulary,
        character_coverage=1,
        minloglevel=2,
    )
    for split in ("train", test):
        tokenise(data, folder, split)
    binarise(folder, workload, f"--testpref {folder}/{test}")
    options = (
        f"--max-tokens {workload.batch_tokens} --required-batch-size-multiple 1 "
        f"--lr {learning_rate} --lr-scheduler polynomial_decay "
        f"--warmup-updates {round(warm_up_share * steps)} "
        f"--total-num-update {steps} --max-update {steps} --no-save-optimizer-state "
        "--weight-decay 0.1"
    )
    train(folder, workload, options)
    return search(folder, workload, folder / "bin")


def translate_again(data, folder, workload, split):
    """Return the translations of `split`.en by the model that `translate` has left in `folder`."""
    tokenise(data, folder, split)
    binarised = folder / f"bin-{split}"
    options = f"-s en -t de --joined-dictionary --srcdict {folder}/bin/dict.en.txt"
    fairseq("preprocess", f"{options} --testpref {folder}/{split} --destdir {binarised}", workload)
    return search(folder, workload, binarised)


def search(folder, workload, binarised):
    """Return the beam-5 translations of the test set in `binarised`, by the model in `folder`."""
    beam = "--beam 5 --batch-size 64 --max-len-a 2 --max-len-b 10 --post-process sentencepiece"
    options = f"{binarised} --path {folder}/fairseq/checkpoint_last.pt {beam}"
    translations = {}
    for _, line in fairseq("generate", options, workload):
        if line.startswith("H-"):
            number, _, text = line.removeprefix("H-").split("\t")
            translations[int(number)] = text
    return [translations[number] for number in sorted(translations)]
