"""The commands. Each imports what it needs when it runs, so that `--help` is instant."""

import json
import math
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

import seqmill
from seqmill.decode.output import Format, Search
from seqmill.errors import InputError, TrainingError

app = typer.Typer(
    help="Train text models from plain files, and put them to work.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

ModelPath = Annotated[
    str, typer.Argument(metavar="MODEL", help="A run folder, model folder or checkpoint.")
]
RecipeWords = Annotated[
    list[str] | None,
    typer.Argument(metavar="[RECIPE.yaml] [KEY=VALUE ...]", help="Later settings win."),
]
Device = Annotated[str, typer.Option(help="auto, cpu, cuda, cuda:N or mps.")]
OutsideTask = Annotated[
    str | None, typer.Option(help="module:Class, for a model whose task is not installed.")
]


def _show_version(wanted: bool) -> None:
    if wanted:
        print(f"seqmill {seqmill.__version__}")
        raise typer.Exit


@app.callback()
def _options(
    version: Annotated[
        bool, typer.Option("--version", callback=_show_version, is_eager=True, help="Show it.")
    ] = False,
) -> None:
    pass


@app.command()
def demo(out: Annotated[Path, typer.Option(help="Its folder.")] = Path("runs/demo")) -> None:
    """Learn to pronounce English words, in about two minutes."""
    from seqmill.demo import run_demo

    print(run_demo(out))


@app.command()
def train(words: RecipeWords = None) -> None:
    """Train a model. The same command again resumes it.

    \b
    seqmill train task=seq2seq out=runs/ende \\
        data.train.source=train.en data.train.target=train.de \\
        data.valid.source=val.en data.valid.target=val.de
    """
    recipe, overrides = _recipe_and_overrides(words)
    seqmill.train(recipe, overrides)


@app.command()
def verify(
    words: RecipeWords = None,
    updates: Annotated[int, typer.Option(min=1, help="How many updates to compare.")] = 3,
) -> None:
    """Show that a recipe gives the same run on other layouts and through a kill.

    Nothing is written to the recipe's `out`. Exits with 1 if a difference is too large.
    """
    from seqmill.training.request import gather
    from seqmill.training.verify import table, verify

    findings = verify(gather(*_recipe_and_overrides(words)), updates)
    print(table(findings))
    raise typer.Exit(0 if all(finding.passed for finding in findings) else 1)


def _recipe_and_overrides(words: list[str] | None) -> tuple[str | None, dict[str, str | None]]:
    from seqmill.recipe.sources import from_words, is_setting

    words = list(words or [])
    recipe = words.pop(0) if words and not is_setting(words[0]) else None
    return recipe, from_words(words)


@app.command()
def generate(
    model: ModelPath,
    input: Annotated[Path | None, typer.Option(help="One source a line. [default: stdin]")] = None,
    output: Annotated[Path | None, typer.Option(help="[default: stdout]")] = None,
    reference: Annotated[
        Path | None, typer.Option(help="Score the output against these lines: BLEU and chrF.")
    ] = None,
    beam: Annotated[int, typer.Option(help="1 is greedy search.")] = Search.beam,
    nbest: Annotated[int, typer.Option(help="Outputs for each input line.")] = Search.nbest,
    format: Annotated[Format, typer.Option(help="jsonl adds scores.")] = "text",
    batch_size: Annotated[int, typer.Option(help="Lines searched at once.")] = Search.batch_size,
    encoding: Annotated[str, typer.Option(help="Of the input and the reference.")] = "utf-8",
    device: Device = "auto",
    task: OutsideTask = None,
) -> None:
    """Generate an output for each input line, in order."""
    from seqmill.cli.generate import Lines, generate_file

    search = Search(beam, nbest, batch_size)
    lines = Lines(input, reference, encoding)
    generate_file(seqmill.load(model, device=device, task=task), lines, output, search, format)


@app.command()
def evaluate(
    model: ModelPath,
    words: Annotated[
        list[str] | None,
        typer.Argument(metavar="[KEY=VALUE ...]", help="data.valid, valid.beam and the like."),
    ] = None,
    device: Device = "auto",
    task: OutsideTask = None,
) -> None:
    """Print a model's metrics as JSON, on its run's validation data or on other data."""
    from seqmill.recipe.sources import from_words

    settings = from_words(words or [])
    metrics = seqmill.load(model, device=device, task=task).evaluate(settings)
    print(json.dumps({name: x if math.isfinite(x) else None for name, x in metrics.items()}))


def main() -> None:
    try:
        app(prog_name="seqmill")
    except BrokenPipeError:
        # The reader has seen enough. Keep Python from complaining again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except (InputError, TrainingError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
