"""Eole 0.6.4, through its own command."""

import json
import re

from environments import python_of
from runs import timed_lines


def updates(folder, workload, count, pieces):
    """When each update ended, and its target tokens."""
    (folder / "eole.vocab").write_text("".join(f"{piece}\t1\n" for piece in pieces), "utf-8")
    on_gpu = workload.device == "cuda"
    config = {
        "data": {"train": {"path_src": f"{folder}/train.en", "path_tgt": f"{folder}/train.de"}},
        "src_vocab": f"{folder}/eole.vocab",
        "share_vocab": True,
        "report_every": 1,
        "seed": 1,
        "model": {
            "architecture": "transformer",
            "layers": workload.layers,
            "hidden_size": workload.width,
            "heads": workload.heads,
            "transformer_ff": workload.ffn,
            "share_embeddings": True,
            "share_decoder_embeddings": True,
            "embeddings": {
                "word_vec_size": workload.width,
                "position_encoding_type": "SinusoidalInterleaved",
            },
        },
        "training": {
            "model_path": f"{folder}/eole",
            "train_steps": count,
            "batch_type": "tokens",
            "normalization": "tokens",
            # Its limit counts padding, as fairseq's does.
            "batch_size": workload.batch_tokens * 9 // 8 // workload.passes,
            "accum_count": [workload.passes],
            "bucket_size": 29000,
            "num_workers": 2 if on_gpu else 0,
            "optim": "adamw",
            "learning_rate": 0.001,
            "max_grad_norm": 1,
            "label_smoothing": 0.1,
            "dropout": [workload.dropout],
            "attention_dropout": [0],
            "param_init_method": "xavier_uniform",
            "log_attention_entropy": False,
            "compute_dtype": "bf16" if on_gpu else "fp32",
            "gpu_ranks": [0] * on_gpu,
        },
    }
    (folder / "eole.yaml").write_text(json.dumps(config))
    lines = timed_lines([python_of("eole"), "-m", "eole.bin.run.train", "-c", folder / "eole.yaml"])
    rows = [(at, re.search(r"Step .* bsz: *\d+/ *(\d+)/", line)) for at, line in lines]
    return [(at, int(row[1]) * workload.passes) for at, row in rows if row]
