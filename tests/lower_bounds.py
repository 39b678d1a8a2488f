"""Print each requirement of pyproject.toml, pinned to its lower bound, for `make test-oldest`."""

import tomllib
from pathlib import Path


def requirements():
    """Return what a user can install: the dependencies, and those of every extra but `dev`."""
    project = tomllib.loads((Path(__file__).parents[1] / "pyproject.toml").read_text("utf-8"))
    extras = project["project"]["optional-dependencies"]
    optional = [item for name, items in extras.items() if name != "dev" for item in items]
    return project["project"]["dependencies"] + optional


if __name__ == "__main__":
    for requirement in requirements():
        print(requirement.replace(">=", "==", 1))
