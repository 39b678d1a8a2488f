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
from harness import (
    make_parser,
    parallel_settings,
    recipe_command,
    train,
    training_rows,
    translation_settings,
)

UPDATES_PER_KILL = 6
MOMENTS = {"starting": 1, "training or validating": 3, "saving": 2}  # Each has its odds.


class Victim:
    """The command, started again whenever it is killed."""

    def __init__(self, settings, log):
        self.settings = settings
        self.log = log
        self.out = Path(settings["out"])
        self.start()

    def start(self):
        """Launch the command, which resumes the run if there is one."""
        self.child = subprocess.Popen(recipe_command(self.settings), stderr=self.log)

    def workers(self):
        """Return the processes that the command has started."""
        return psutil.Process(self.child.pid).children()

    def partial_checkpoints(self):
        """Return the temporary folders of checkpoints that are half written or half deleted."""
        return set((self.out / "checkpoints").glob(".partial-*"))

    def wait_until(self, condition):
        """Wait for a condition, or end the benchmark if the command ends first."""
        while not condition():
            if self.child.poll() is not None:
                self.exit_with_log()
            time.sleep(0.002)

    def exit_with_log(self):
        """End the benchmark with the last lines of a command that nobody killed."""
        self.log.seek(0)
        sys.exit("The command ended by itself:\n" + "".join(self.log.readlines()[-5:]))

    def reach(self, moment, rng):
        """Wait until the run is at a random point of one of `MOMENTS`."""
        self.wait_until(lambda: len(self.workers()) == 2)
        if moment == "starting":
            time.sleep(rng.uniform(0, 3))
            return
        stale = self.partial_checkpoints()
        goal = len(training_rows(self.out)) + rng.randint(1, UPDATES_PER_KILL - 2)
        self.wait_until(lambda: len(training_rows(self.out)) >= goal)
        if moment == "saving":
            self.wait_until(lambda: self.partial_checkpoints() - stale)
        time.sleep(rng.uniform(0, 0.02 if moment == "saving" else 0.2))

    def kill(self, whom, rng):
        """Kill the `command` or a random `worker`, and see that the run starts again."""
        workers = self.workers()
        target = self.child if whom == "command" else rng.choice(workers)
        target.kill()
        deadline = time.monotonic() + 10
        while any(map(is_alive, workers)):
            if time.monotonic() > deadline:
                sys.exit("A worker outlived its group")
            time.sleep(0.01)
        if whom == "command":
            self.child.wait()
            self.start()


def is_alive(process):
    """Return whether a process has yet to end."""
    with suppress(psutil.NoSuchProcess):
        return process.status() != psutil.STATUS_ZOMBIE
    return False


def final_state(run, steps):
    """Return, by name, the bytes of a finished run's tensors and its logged losses."""
    files = [f"checkpoints/step-{steps}/{name}.safetensors" for name in ("model", "optimiser")]
    state = {name: Path(run, name).read_bytes() for name in [*files, "model/model.safetensors"]}
    return state | {"logged losses": [(row["step"], row["loss"]) for row in training_rows(run)]}


def make_recipe(arguments, folder, steps):
    """Return the settings of a tiny run that validates and saves often."""
    recipe = translation_settings(arguments.data, folder) | parallel_settings(2, arguments.strategy)
    recipe |= {
        "model.preset": "tiny",
        "train.steps": steps,
        "train.batch_tokens": 512,
        "data.valid.source": arguments.data / "val.en",
        "data.valid.target": arguments.data / "val.de",
        "valid.max_examples": 8,
        "valid.every": 10,
        "checkpoint.every": 3,
        "parallel.restarts": arguments.kills,
    }
    if arguments.strategy == "pipeline":
        recipe["parallel.split"] = "5,2"  # Two measurements might disagree.
    return recipe


def main():
    """Kill one run again and again, train another in one go, and compare the two."""
    parser = make_parser(__doc__, "multi30k")
    parser.add_argument("--kills", type=int, default=50, help="Kill the run this many times.")
    parser.add_argument("--strategy", default="data", help="Use this parallel.strategy.")
    parser.add_argument("--seed", type=int, default=0, help="Draw the kills from this seed.")
    arguments = parser.parse_args()
    rng = random.Random(arguments.seed)
    steps = UPDATES_PER_KILL * arguments.kills + 20
    kills = Counter()
    half_written = set()
    with tempfile.TemporaryDirectory() as folder, open(f"{folder}/log", "a+") as log:
        recipe = make_recipe(arguments, folder, steps)
        victim = Victim(recipe | {"out": f"{folder}/killed"}, log)
        try:
            for _ in range(arguments.kills):
                (moment,) = rng.choices(list(MOMENTS), list(MOMENTS.values()))
                whom = rng.choice(["command", "worker"])
                victim.reach(moment, rng)
                victim.kill(whom, rng)
                half_written |= victim.partial_checkpoints()
                kills[whom, moment] += 1
            if victim.child.wait():
                victim.exit_with_log()
        finally:
            victim.child.kill()
        train(recipe | {"out": f"{folder}/unbroken"})
        killed = final_state(f"{folder}/killed", steps)
        unbroken = final_state(f"{folder}/unbroken", steps)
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
