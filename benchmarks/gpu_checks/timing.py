"""The timed rows. Each leaves its figures in the shared folder, for later rows to compare with.

A row fails if its work does, and not because a goal is missed.
"""

import json
import math
import os
import re
import time
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any
from unittest import mock

import generation
import harness
import with_fairseq
import with_trainer
from training import matmul_speed
from workloads import write_pieces

from gpu_checks.bench import ON_CPU, Bench, SkipError, as_arguments, require, seqmill
from gpu_checks.gate import FALLBACK, PATHS, compiled_graphs, taking
from gpu_checks.timed_data import LM_CONTEXT, RACES, Race, write_text
from gpu_checks.toy_data import Settings
from seqmill.training.logs.logger import RunLogger
from seqmill.training.loop import Loop
from seqmill.training.run import train
from seqmill.utils.graphs import TRUST_VARIABLE

_SECONDS = {"cuda": 3.0, "cpu": 0.1}  # seqmill's training is timed for at least this long.
_ROOMY_GIGABYTES = 70  # Such a card holds the large models beside the other rows.
_BLEU_GOAL = 35
_BLEU_EPOCHS = 3  # On a CPU, two give 35.7, which leaves little margin.


def _save(bench: Bench, name: str, figures: Any) -> None:
    """Leave figures for later rows."""
    (bench.shared / f"{name}.json").write_text(json.dumps(figures))


def _load(bench: Bench, name: str) -> Any:
    """Return an earlier row's figures, or None if it did not run or failed."""
    path = bench.shared / f"{name}.json"
    return json.loads(path.read_text()) if path.exists() else None


def _goal(goal: int | None, unit: str) -> str:
    """Return the remark that follows a figure which has a goal."""
    return f" (goal {goal}{unit})" if goal else ""


def _data_settings(race: Race, folder: Path) -> Settings:
    """Return the settings that read a race's text, with nothing held out."""
    settings = harness.translation_settings(folder / "text", folder)
    if not race.is_language_model:
        return settings
    del settings["data.train.source"], settings["data.train.target"]
    return settings | {
        "task": "causal_lm",
        "data.train": folder / "text/train.en",
        "data.document": "line",
        "data.max_length": LM_CONTEXT,
        "model.norm": "layer",
        "model.positions": "learned",
        "model.activation": "gelu_tanh",
    }


def _prepared(bench: Bench, name: str) -> tuple[Race, Path, dict[str, Any]]:
    """Return a race, its folder and its tokens' figures, which the first call makes."""
    if not bench.machine.has_bf16:
        raise SkipError("the timings are in bf16, which this GPU lacks")
    race = RACES[name].on(bench.machine.device)

    def prepare(folder: Path) -> None:
        (folder / "text").mkdir(parents=True, exist_ok=True)
        write_text(folder / "text", race)
        # The peers take their tokenizer from this run, so its model may be tiny.
        tiny = {"model.layers": 1, "model.width": 8, "model.heads": 1, "model.ffn": 8}
        tiny |= {"train.steps": 1, "train.batch_examples": 1, "out": folder / "run"}
        train(_data_settings(race, folder) | race.workload.settings | ON_CPU | tiny)
        pieces, (sources, targets) = write_pieces(folder / "text", folder)
        _save(bench, f"{name}-tokens", {"pieces": pieces, "sources_per_target": sources / targets})

    folder = bench.once(f"race-{name}", prepare)
    tokens = _load(bench, f"{name}-tokens")
    workload = race.workload._replace(vocabulary=len(tokens["pieces"]) + 4)
    return race._replace(workload=workload), folder, tokens


class _EnoughError(Exception):
    """The error that ends a timed run, whose checkpoint would take longer than its updates."""


def _time_seqmill(bench: Bench, name: str, path: str, seconds: float) -> tuple[float, float]:
    """Train, and return the target tokens a second, and the seconds to the log's first row.

    That row is not counted, since it compiles and captures. The clock is the wall's.
    """
    _, folder, _ = _prepared(bench, name)
    race = RACES[name].on(bench.machine.device)
    settings = _data_settings(race, folder) | race.workload.settings | PATHS[path]
    settings |= {"optim.name": race.optimiser, "out": bench.folder / "run"}
    settings |= {"train.steps": 10**6, "checkpoint.every": 10**6, "log.every": race.updates // 2}
    times, tokens, graphs = [], [], set()

    class Clock(RunLogger):
        def on_row(self, row: dict[str, Any]) -> None:
            require(math.isfinite(row["loss"]) and not row["skipped"], "the loss is not finite")
            times.append(time.perf_counter())
            tokens.append(row["tokens"])
            graphs.add(compiled_graphs())
            require(len(graphs) == 1, "it compiled again after its first updates")
            if len(times) > 1 and times[-1] - times[0] >= seconds:
                raise _EnoughError

    def clocked_loop(*arguments: Any) -> Loop:
        return Loop(*arguments[:-1], Clock())

    started = time.perf_counter()
    with (
        taking(bench, path),
        mock.patch("seqmill.training.run.Loop", clocked_loop),
        suppress(_EnoughError),
    ):
        train(settings)
    return sum(tokens[1:]) / (times[-1] - times[0]), times[0] - started


def prepare(bench: Bench, name: str) -> None:
    """Tokenise a race's text and fill the compiler's cache, while the checks run beside it."""
    _prepared(bench, name)
    if bench.machine.gigabytes < _ROOMY_GIGABYTES:
        bench.note = "tokenised; the timed row will compile"
        return
    _, seconds = _time_seqmill(bench, name, "compiled", 0)
    bench.note = f"compiled and captured in {seconds:.0f} s, on one busy core"


def time_matmul(bench: Bench) -> None:
    """Measure the rate of a large matrix product, which is in bf16 on a GPU."""
    speed = matmul_speed(bench.machine.device)
    _save(bench, "matmul", speed)
    bench.note = f"{speed / 1e12:,.2f} TFLOP/s"


def time_training(bench: Bench, name: str, contender: str) -> None:
    """Time one contender: a path of seqmill's, `trainer` or `fairseq`."""
    if contender == "fairseq" and not with_fairseq.is_installed():
        raise SkipError("fairseq is not installed; benchmarks/training.py installs it")
    race, folder, tokens = _prepared(bench, name)
    remarks = []
    if contender in PATHS:
        speed, start_up = _time_seqmill(bench, name, contender, _SECONDS[bench.machine.device])
        remarks.append(f"{start_up:.0f} s to start")
    elif contender == "fairseq":
        warm_up = race.updates // 2
        count = warm_up + race.updates
        updates = with_fairseq.time_updates(folder, race.workload, count, tokens["pieces"])
        end_times, sizes = zip(*updates, strict=True)
        speed = sum(sizes[warm_up:]) / (end_times[-1] - end_times[warm_up - 1])
    elif race.is_language_model:
        speed = with_trainer.language_model_speed(
            folder / "text", folder, race.workload, race.updates, LM_CONTEXT
        )
    else:
        speed = with_trainer.training_speed(folder / "text", folder, race.workload, race.updates)
    figures = [f"{speed:,.0f} tokens/s"]
    if matmul := _load(bench, "matmul"):
        share = speed * race.flop(tokens["sources_per_target"]) / matmul
        goal = race.share_goal if contender == "compiled" else None
        figures.append(f"{share:.0%} of matmul{_goal(goal, '%')}")
    if contender == "compiled":
        _save(bench, name, speed)
    elif ours := _load(bench, name):
        goal = race.fairseq_goal if contender == "fairseq" else None
        figures.append(f"compiled seqmill is {ours / speed:.2f}x this{_goal(goal, 'x')}")
    bench.note = "; ".join(figures + remarks)


def _beam_translator(bench: Bench, contender: str) -> tuple[Callable, list[str]]:
    """Return a contender's translating function, for the default model in fp32, and its lines."""
    _, folder, _ = _prepared(bench, "default")
    device = bench.machine.device
    race = RACES["default"].on(device)
    settings = _data_settings(race, folder) | race.workload.settings | {"train.steps": 1}
    run = bench.once("beam", lambda out: seqmill("train", *as_arguments(settings | {"out": out})))
    lines = harness.read_lines(folder / "text/train.en")
    lines = lines[: generation.LINES if device == "cuda" else generation.BATCH]
    search = generation.Search(generation.BATCH, generation.STEPS, generation.STEPS)
    if contender in PATHS:
        return generation.seqmill_translator(run, device, "seqmill", search), lines
    import transformers

    exported = bench.folder / "exported"
    seqmill("export", run, "--to", "transformers", "--out", exported)
    tokenizer = transformers.AutoTokenizer.from_pretrained(exported)
    return generation.transformers_translator(exported, device, tokenizer, search), lines


def time_beam(bench: Bench, contender: str) -> None:
    """Time beam search as generation.py does, in batches and for one sentence at a time.

    The best of three rounds counts, so capturing is left out.
    """

    def best_speed(calls: list[list[str]]) -> float:
        speeds = []
        for _ in range(3):
            started = time.perf_counter()
            count = sum(len(translate(call)) for call in calls)
            speeds.append(count / (time.perf_counter() - started))
        return max(speeds)

    with taking(bench, contender if contender in PATHS else "plain"):
        translate, lines = _beam_translator(bench, contender)
        singles = lines[: generation.SINGLE_LINES if bench.machine.device == "cuda" else 2]
        speeds = [best_speed([lines]), best_speed([[line] for line in singles])]
    bench.note = f"{speeds[0]:,.0f} sentences/s in batches, and {speeds[1]:,.1f} singly"
    if contender == "fixed":
        _save(bench, "beam", speeds)
    elif ours := _load(bench, "beam"):
        ratios = " and ".join(f"{a / b:.2f}x" for a, b in zip(ours, speeds, strict=True))
        goal = 3 if contender == "transformers" else None
        bench.note += f"; captured search is {ratios} this{_goal(goal, 'x')}"


def time_to_bleu(bench: Bench) -> None:
    """Time the two commands from raw Multi30k to translations, with the gate open and no caches."""
    import sacrebleu

    if bench.machine.multi30k is None:
        raise SkipError("it needs --data")
    data, device = Path(bench.machine.multi30k), bench.machine.device
    run, output = bench.folder / "run", bench.folder / "output"
    settings = {"task": "seq2seq", "out": run, "train.device": device, "data.hold_out": 0}
    settings |= {"data.train.source": data / "train.en", "data.train.target": data / "train.de"}
    if device == "cuda":
        settings["train.epochs"] = _BLEU_EPOCHS
    else:
        settings |= RACES["default"].on(device).workload.settings | {"train.steps": 2}
    search = ["--input", data / "test2016.en", "--output", output, "--device", device]
    search += [] if device == "cuda" else ["--max-length=2"]
    caches = ("TRITON_CACHE_DIR", "TORCHINDUCTOR_CACHE_DIR")
    environment = os.environ | {name: str(bench.folder / name) for name in caches}
    environment[TRUST_VARIABLE] = "1"
    seconds, printed = [], ""
    for command in (harness.recipe_command(settings), [*harness.SEQMILL, "generate", run, *search]):
        started = time.perf_counter()
        lines = harness.timed_lines(command, environment)
        seconds.append(time.perf_counter() - started)
        printed += "".join(f"{at:6.1f} s  {line}\n" for at, line in lines)
    print(printed)
    fallback = re.search(f"warning: .*{FALLBACK}.*", printed)
    require(not fallback, f"it fell back: {fallback and fallback[0]}")
    require(device == "cpu" or "replayed as CUDA graphs" in printed, "auto took the plain path")
    references = harness.read_lines(data / "test2016.de")
    bleu = sacrebleu.corpus_bleu(harness.read_lines(output), [references]).score
    bench.note = (
        f"{bleu:.1f} BLEU in {sum(seconds):.1f} s, of which {seconds[0]:.1f} to train "
        f"(goal {_BLEU_GOAL} in 30 s)"
    )
