"""The commands. Each imports what it needs when it runs, so that `--help` is instant."""

import atexit
import gc
import os
import sys
from pathlib import Path
from typing import Annotated

import typer

import seqmill
from seqmill.cli import convert_commands, inference_commands
from seqmill.utils.errors import InputError, TrainingError

app = typer.Typer(
    help="Train text models from plain files, and put them to work.",
    no_args_is_help=True,
    add_completion=False,
    pretty_exceptions_enable=False,
    rich_markup_mode=None,
    context_settings={"help_option_names": ["-h", "--help"]},
)

RecipeWords = Annotated[
    list[str] | None,
    typer.Argument(metavar="[RECIPE.yaml] [KEY=VALUE ...]", help="Later settings win."),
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
    from seqmill.tools.demo import run_demo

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
def check(words: RecipeWords = None) -> None:
    """Describe a recipe's data and its problems, and estimate the run's time.

    It takes the words of `seqmill train`, and trains nothing. With `out`, it leaves the tokenised
    data there for the run.
    """
    from seqmill.tools.check.command import check
    from seqmill.training.setup.request import merge_settings

    if found := check(merge_settings(*_recipe_and_overrides(words))):
        print(found)


@app.command()
def report(
    runs: Annotated[list[Path], typer.Argument(metavar="RUN...", help="Run folders.")],
    output: Annotated[
        Path | None, typer.Option(help="Default: report.html, in the folder of an only run.")
    ] = None,
) -> None:
    """Write one HTML page about a run, or about several with their curves overlaid."""
    from seqmill.report.page import check_place, write_report

    if output:
        check_place(output)
    write_report(runs, output := output or (Path() if runs[1:] else runs[0]) / "report.html")
    print(output)


@app.command()
def verify(
    words: RecipeWords = None,
    updates: Annotated[int, typer.Option(min=1, help="How many updates to compare.")] = 3,
) -> None:
    """Show that a recipe gives the same run on other layouts and through a kill.

    Nothing is written to the recipe's `out`. Exits with 1 if a difference is too large.
    """
    from seqmill.tools.verify import table, verify
    from seqmill.training.setup.request import merge_settings

    findings = verify(merge_settings(*_recipe_and_overrides(words)), updates)
    print(table(findings))
    raise typer.Exit(0 if all(finding.passed for finding in findings) else 1)


@app.command()
def profile(
    words: RecipeWords = None,
    updates: Annotated[int, typer.Option(min=1, help="How many updates to time.")] = 5,
    synthetic: Annotated[
        str | None,
        typer.Option(
            metavar="NxLENGTH",
            help="Instead of data, N made-up sequences an update; for pairs also NxSOURCE:TARGET.",
        ),
    ] = None,
) -> None:
    """Show where the time of a recipe's updates goes, layer by layer.

    It writes time.json, profile.json and profile-trace.json in `out`, and leaves a run there alone.
    """
    from seqmill.tools.profile.command import profile
    from seqmill.tools.profile.findings import table
    from seqmill.training.setup.request import merge_settings

    if found := profile(merge_settings(*_recipe_and_overrides(words)), updates, synthetic):
        print(table(found))


def _recipe_and_overrides(words: list[str] | None) -> tuple[str | None, dict[str, str | None]]:
    from seqmill.recipe.sources import from_words, is_setting

    words = list(words or [])
    recipe = words.pop(0) if words and not is_setting(words[0]) else None
    return recipe, from_words(words)


for command in (
    inference_commands.generate,
    inference_commands.score,
    inference_commands.embed,
    inference_commands.rerank,
    inference_commands.evaluate,
    convert_commands.average,
    convert_commands.export,
):
    app.command()(command)
importing = typer.Typer(no_args_is_help=True, rich_markup_mode=None)
importing.command()(convert_commands.fairseq)
importing.command()(convert_commands.elmo)
app.add_typer(importing, name="import", help="Make a model from another library's files.")


def main() -> None:
    atexit.register(gc.freeze)  # Or Python spends its last second collecting all of torch.
    try:
        app(prog_name="seqmill")
    except BrokenPipeError:
        # The reader has seen enough. Keep Python from complaining again as it exits.
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
        sys.exit(1)
    except (InputError, TrainingError, OSError) as error:
        print(f"error: {error}", file=sys.stderr)
        sys.exit(2 if isinstance(error, InputError) else 1)
