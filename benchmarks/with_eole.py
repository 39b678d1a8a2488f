"""Training with Eole 0.6.4, through its own command."""

import json
import re

from environments import python_of
from harness import timed_lines


def make_config(folder, workload, count):
    """Return Eole's configuration for this many updates on the files in `folder`."""
    on_gpu = workload.device == "cuda"
    return {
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
            "batch_size": workload.batch_tokens * 9 // 8 // workload.micro_batches,
            "accum_count": [workload.micro_batches],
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
            "gpu_ranks": [0] if on_gpu else [],
        },
    }


def time_updates(folder, workload, count, pieces):
    """Train, and return when each update ended and its target tokens."""
    (folder / "eole.vocab").write_text("".join(f"{piece}\t1\n" for piece in pieces), "utf-8")
    config = folder / "eole.yaml"
    config.write_text(json.dumps(make_config(folder, workload, count)))
    updates = []
    for seconds, line in timed_lines([python_of("eole"), "-m", "eole.bin.run.train", "-c", config]):
        if match := re.search(r"Step .* bsz: *\d+/ *(\d+)/", line):
            updates.append((seconds, int(match[1]) * workload.micro_batches))
    return updates
