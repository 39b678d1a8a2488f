"""A run that is killed with SIGKILL at random moments, against the same run left alone.

    python benchmarks/crashes.py DATA [--kills 50] [--strategy data] [--seed 0]

Two processes train a tiny model on Multi30k, with validation. Each kill hits the command or one
worker: while starting, at any time after some update, or while a checkpoint is being written.
Exits with 1 unless weights, optimiser state, best model and logged losses are all identical.
"""

import random
import subprocess
import sys
import tempfile
import time
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil
from runs import command, layout, parser_for, train, training_rows, translation

UPDATES_PER_KILL = 6
MOMENTS = {"starting": 1, "training or validating": 3, "saving": 2}  # With their odds.


class Victim:
    """The command, started again whenever it is killed."""

    def __init__(self, settings, log):
        self.settings, self.log, self.out = settings, log, Path(settings["out"])
        self.start()

    def start(self):
        self.child = subprocess.Popen(command(self.settings), stderr=self.log)

    def workers(self):
        return psutil.Process(self.child.pid).children()

    def drafts(self):
        return set((self.out / "checkpoints").glob(".partial-*"))

    def wait_until(self, condition):
        while not condition():
            if self.child.poll() is not None:
                self.log.seek(0)
                sys.exit("The command ended by itself:\n" + "".join(self.log.readlines()[-5:]))
            time.sleep(0.002)

    def reach(self, moment, rng):
        self.wait_until(lambda: len(self.workers()) == 2)
        if moment == "starting":
            time.sleep(rng.uniform(0, 3))
            return
        stale, furthest = self.drafts(), len(training_rows(self.out))
        goal = furthest + rng.randint(1, UPDATES_PER_KILL - 2)
        self.wait_until(lambda: len(training_rows(self.out)) >= goal)
        if moment == "saving":
            self.wait_until(lambda: self.drafts() - stale)
        time.sleep(rng.uniform(0, 0.02 if moment == "saving" else 0.2))

    def kill(self, whom, rng):
        workers = self.workers()
        (self.child if whom == "command" else rng.choice(workers)).kill()
        deadline = time.monotonic() + 10
        while any(map(alive, workers)):
            if time.monotonic() > deadline:
                sys.exit("A worker outlived its group")
            time.sleep(0.01)
        if whom == "command":
            self.child.wait()
            self.start()


def alive(process):
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def result(run, steps):
    files = [f"checkpoints/step-{steps}/{name}.safetensors" for name in ("model", "optimiser")]
    found = {name: Path(run, name).read_bytes() for name in [*files, "model/model.safetensors"]}
    return found | {"logged losses": [(row["step"], row["loss"]) for row in training_rows(run)]}


def main():
    parser = parser_for(__doc__)
    parser.add_argument("--kills", type=int, default=50)
    parser.add_argument("--strategy", default="data")
    parser.add_argument("--seed", type=int, default=0)
    arguments = parser.parse_args()
    rng, steps = random.Random(arguments.seed), UPDATES_PER_KILL * arguments.kills + 20
    kills, half_written = Counter(), set()
    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/log", "a+") as log:
        recipe = translation(arguments.data, folder) | layout(2, arguments.strategy)
        recipe |= {"model.preset": "tiny", "train.steps": steps, "train.batch_tokens": 512}
        recipe |= {"data.valid.source": arguments.data / "val.en", "valid.max_examples": 8}
        recipe |= {"data.valid.target": arguments.data / "val.de", "valid.every": 10}
        recipe |= {"checkpoint.every": 3, "parallel.restarts": arguments.kills}
        if arguments.strategy == "pipeline":
            recipe["parallel.split"] = "5,2"  # Two measurements might disagree.
        victim = Victim(recipe | {"out": f"{folder}/killed"}, log)
        try:
            for _ in range(arguments.kills):
                (moment,) = rng.choices(list(MOMENTS), list(MOMENTS.values()))
                whom = rng.choice(["command", "worker"])
                victim.reach(moment, rng)
                victim.kill(whom, rng)
                half_written |= victim.drafts()
                kills[whom, moment] += 1
            if victim.child.wait():
                victim.wait_until(lambda: False)
        finally:
            victim.child.kill()
        train(recipe | {"out": f"{folder}/unbroken"})
        killed, unbroken = (result(f"{folder}/{name}", steps) for name in ("killed", "unbroken"))
    for (whom, moment), count in sorted(kills.items()):
        print(f"{count:>3} kills of the {whom} while {moment}")
    print(
        f"{len(half_written):>3} of the {kills.total()} left a checkpoint half written or deleted"
    )
    for name in killed:
        print(f"{name}: {'identical' if killed[name] == unbroken[name] else 'DIFFERENT'}")
    sys.exit(killed != unbroken)


if __name__ == "__main__":
    main()
