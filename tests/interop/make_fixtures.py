"""Writes the folder `fairseq/` beside this file. Run it where fairseq 0.12.2 is installed.

Real fairseq binarises a toy corpus, trains tiny models on it, and generates with them. Its
commands' options are kept in the first line of each output, for test_fairseq.py to translate.
"""

import argparse
import os
import random
import shutil
import subprocess
import sys
from pathlib import Path

import torch
from omegaconf import OmegaConf

HERE = Path(__file__).with_name("fairseq")
ENGLISH = "zero one two three four five six seven eight nine".split()  # noqa: SIM905
GERMAN = "null eins zwei drei vier fünf sechs sie@@_ben acht neun".split()  # noqa: SIM905
SHAPE = " ".join(
    f"--{side}-layers {layers} --{side}-embed-dim 16 --{side}-ffn-embed-dim 16 "
    f"--{side}-attention-heads 2"
    for side, layers in (("encoder", 1), ("decoder", 2))
)
DATA = {"joint": "--joined-dictionary", "separate": "--dataset-impl lazy"}
MODELS = {
    "pre": "separate --encoder-normalize-before --decoder-normalize-before --activation-fn gelu",
    "post": "separate --share-decoder-input-output-embed --activation-fn gelu_accurate",
    "tied": "joint --share-all-embeddings",
    "learned": "joint --encoder-learned-pos --decoder-learned-pos --layernorm-embedding "
    "--no-scale-embedding --max-source-positions 40 --max-target-positions 30",
}
# Uneven widths, an even kernel, residuals from further back and from nowhere, and a layer that does
# not attend; and then shared embeddings.
CONVOLUTIONAL = {
    "fconv": "separate --encoder-layers [(16,3)]*2+[(24,2,2)] --decoder-out-embed-dim 12 "
    "--decoder-layers [(16,3),(24,2),(24,3,0)] --decoder-attention [True,False,True]",
    "fconv-tied": "joint --encoder-layers [(16,3)] --decoder-layers [(16,3)]*2 "
    "--decoder-out-embed-dim 16 --share-input-output-embed",
}
FCONV = "--arch fconv --encoder-embed-dim 16 --decoder-embed-dim 16 --max-source-positions 40 "
FCONV += "--max-target-positions 30"
SEARCHES = [
    *(f"{model} --nbest 2 --print-alignment" for model in [*MODELS, "old", "hydra"]),
    "pre --lenpen 0.2 --unkpen 3 --remove-bpe",
    "pre --min-len 4 --max-len-b 5",  # On a CPU, 0.12.2 lets n-grams repeat whatever it is told.
    "post --prefix-size 2 --beam 2 --temperature 1.7",
    "tied:learned --print-alignment",
    "tied:learned --score-reference",
    "fconv --nbest 2 --print-alignment",
    "fconv --score-reference",
    "fconv-tied --nbest 2 --print-alignment",
]
HYDRA = """
common: {cpu: true}
task: {_name: translation, data: joint}
dataset: {batch_size: 32, disable_validation: true, valid_subset: test, num_workers: 0}
checkpoint: {save_dir: work/hydra, no_save_optimizer_state: true, no_epoch_checkpoints: true}
optimization: {max_update: 200, lr: [0.01]}
optimizer: {_name: adam}
lr_scheduler: {_name: fixed}
criterion: {_name: cross_entropy}
model:
  _name: transformer
  share_all_embeddings: true
  base_layers: 0
  encoder_layers: 1
  encoder_embed_dim: 16
  encoder_ffn_embed_dim: 16
  encoder_attention_heads: 4
  encoder_normalize_before: true
  decoder_layers: 1
  decoder_embed_dim: 16
  decoder_input_dim: 16
  decoder_output_dim: 16
  decoder_ffn_embed_dim: 16
  decoder_attention_heads: 4
  decoder_normalize_before: true
"""


def fairseq(program, words):
    if words.startswith("separate"):
        words += f" {DATA['separate']}"
    command = [sys.executable, "-m", f"fairseq_cli.{program}", *words.split()]
    variables = os.environ | {"TORCH_FORCE_NO_WEIGHTS_ONLY_LOAD": "1"}
    return subprocess.run(
        command, stdout=subprocess.PIPE, text=True, check=True, env=variables
    ).stdout


def write_corpus(folder):
    rng = random.Random(1)
    for split, count in (("train", 400), ("test", 6)):
        rows = [[rng.randrange(11) for _ in range(rng.randint(2, 6))] for _ in range(count)]
        names = [[f"N{rng.randrange(10**6)}" for _ in row] for row in rows]  # Become <unk>.
        for language, words in (("en", ENGLISH), ("de", GERMAN)):
            lines = [
                " ".join([*words, name][n] for n, name in zip(row, own, strict=True))
                for row, own in zip(rows, names, strict=True)
            ]
            (folder / f"{split}.{language}").write_text("\n".join(lines).replace("_", " ") + "\n")


def as_in_2018(new):
    """Fused projections, numbered norms, `embed_out` and `args`, which fairseq still reads."""
    weights = {}
    for name, value in new["model"].items():
        if "q_proj" in name:
            parts = [new["model"][name.replace("q_proj", f"{x}_proj")] for x in "qkv"]
            weights[name.replace("q_proj.", "in_proj_")] = torch.cat(parts)
        elif "k_proj" not in name and "v_proj" not in name:
            if name.startswith("encoder"):
                name = name.replace("self_attn_layer_norm", "layer_norms.0")
                name = name.replace("final_layer_norm", "layer_norms.1")
            weights[name.replace("output_projection.weight", "embed_out")] = value
    kept = {name: new[name] for name in ("extra_state", "optimizer_history")}
    return kept | {"args": argparse.Namespace(**vars(new["cfg"]["model"])), "model": weights}


def main(work):
    write_corpus(work)
    for name, options in DATA.items():
        files = f"--trainpref {work}/train --testpref {work}/test --destdir {name}"
        fairseq("preprocess", f"-s en -t de {files} --thresholdsrc 3 --thresholdtgt 3 {options}")
    (work / "recipe.yaml").write_text(HYDRA)
    fairseq("hydra_train", "--config-dir work --config-name recipe hydra.run.dir=.")
    models = {name: f"{x} --arch transformer {SHAPE}" for name, x in MODELS.items()}
    models |= {name: f"{x} {FCONV}" for name, x in CONVOLUTIONAL.items()}
    for name, options in models.items():
        fairseq(
            "train",
            f"{options} --cpu --optimizer adam --lr 0.01 "
            f"--max-update 200 --disable-validation --num-workers 0 --save-dir {work}/{name} "
            "--valid-subset test --batch-size 32 --no-save-optimizer-state --no-epoch-checkpoints",
        )
    for name in [*models, "hydra"]:
        shutil.copy(work / name / "checkpoint_last.pt", f"{name}.pt")
    old = as_in_2018(torch.load("pre.pt", weights_only=False))
    torch.save(old, "old.pt", _use_new_zipfile_serialization=False)
    # Releases around 0.10 pickled omegaconf's own objects.
    hydra = torch.load("hydra.pt", weights_only=False)
    torch.save(hydra | {"cfg": OmegaConf.create(hydra["cfg"])}, "hydra.pt")

    for number, search in enumerate(SEARCHES):
        models, _, options = search.partition(" ")
        data = "separate" if models in ("pre", "post", "old", "fconv") else "joint"
        paths = ":".join(f"{model}.pt" for model in models.split(":"))
        output = fairseq("generate", f"{data} --cpu --path {paths} {options}")
        lines = [line for line in output.splitlines() if line[1] == "-" or "BLEU4" in line]
        Path(f"search-{number}.txt").write_text("\n".join([f"{data} {search}", *lines, ""]))
    for litter in [*HERE.glob("*/train.*"), *HERE.rglob("*.log")]:
        litter.unlink()


if __name__ == "__main__":
    shutil.rmtree(HERE, ignore_errors=True)
    HERE.mkdir()
    os.chdir(HERE)
    os.mkdir("work")  # Checkpoints store their paths, so these are relative.
    main(Path("work"))
    for folder in ("work", ".hydra"):
        shutil.rmtree(folder, ignore_errors=True)
