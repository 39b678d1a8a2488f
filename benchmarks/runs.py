"""What the benchmarks that drive the `seqmill train` command share."""

import argparse
import json
import subprocess
import sys
from pathlib import Path


def parser_for(description):
    def multi30k(folder):
        path = Path(folder, "multi30k")
        if not (path / "train.en").is_file():
            raise argparse.ArgumentTypeError(f"there is no {path / 'train.en'}")
        return path

    parser = argparse.ArgumentParser(description=description.partition("\n")[0])
    parser.add_argument("data", type=multi30k, help="the folder that holds multi30k/")
    return parser


def translation(data, folder):
    """Multi30k English to German on the CPU, tokenised once for all the runs in a folder."""
    return {
        "task": "seq2seq",
        "data.train.source": data / "train.en",
        "data.train.target": data / "train.de",
        "data.cache": Path(folder, "cache"),
        "train.device": "cpu",
        "log.every": 1,
    }


def layout(processes, strategy="data"):
    return {"parallel.processes": processes, "parallel.strategy": strategy}


def command(settings):
    return [sys.executable, "-m", "seqmill", "train", *(f"{k}={v}" for k, v in settings.items())]


def train(settings):
    """Run to the end, and give the training rows."""
    result = subprocess.run(command(settings), capture_output=True, text=True)
    if result.returncode:
        sys.exit(result.stderr)
    return training_rows(settings["out"])


def training_rows(run):
    """The rows that are complete so far."""
    file = Path(run, "metrics.jsonl")
    lines = file.read_text().split("\n")[:-1] if file.exists() else []
    return [row for row in map(json.loads, lines) if row["split"] == "train"]
