"""The commands that train many runs, and that rank them."""

from pathlib import Path
from typing import Annotated, Literal

from typer import Argument, Exit, Option

import seqmill
from seqmill.cli.numbers import whole_number_option
from seqmill.cli.recipe_arguments import RecipeArguments, recipe_and_overrides
from seqmill.cli.standard_streams import print_result
from seqmill.utils.messages import counted, log, print_message
from seqmill.utils.numbers import Processes


def sweep(
    arguments: RecipeArguments = None,
    vary: Annotated[
        list[str] | None,
        Option(
            metavar="KEY=A,B,C",
            help="A key and its values. Repeat it for a grid. Put a list in brackets, and a value "
            "with a comma in quotes.",
        ),
    ] = None,
    jobs: Annotated[
        int | None,
        whole_number_option(
            Processes,
            help="Number of runs to train at once. Default: one for each GPU, or for every four "
            "cores.",
        ),
    ] = None,
) -> None:
    """Train a run for each combination of some keys' values, and rank them.

    Each run is a folder in `out`. Running the command again resumes the sweep, and adds any new
    values. It exits with 1 if a run has failed.

    \b
    seqmill sweep recipe.yaml out=runs/lr \\
        --vary optim.lr=0.003,0.01,0.03 --vary seed=1,2
    """
    from seqmill.tools.sweep.values import parse_vary

    result = seqmill.sweep(*recipe_and_overrides(arguments), vary=parse_vary(vary or []), jobs=jobs)
    print_result(str(result))
    if result.failed:
        print_message(f"error: {len(result.failed):,} of {counted(len(result.runs), 'run')} failed")
        raise Exit(1)


def report(
    runs: Annotated[
        list[Path],
        Argument(metavar="RUN...", help="Run folders, sweeps, or other folders that hold runs."),
    ],
    output: Annotated[
        list[Path] | None,
        Option(
            help="Write the page to this .html file, or the table to this .csv, .md or .tex file. "
            "It may be repeated. With no option at all, the page is report.html in RUN or, if "
            "there are several, in the current folder."
        ),
    ] = None,
    format: Annotated[
        Literal["text", "csv", "markdown", "latex"] | None,
        Option(help="Format of the table on stdout. Default: text."),
    ] = None,
    curves: Annotated[
        Path | None, Option(help="Write each of the page's charts to this folder, as an SVG file.")
    ] = None,
) -> None:
    """Rank some runs in a table, and write one HTML page with their curves overlaid."""
    page = None
    if not (output or format or curves):
        page = (runs[0] if len(runs) == 1 and runs[0].is_dir() else Path()) / "report.html"
    ranking = seqmill.report(runs, output or page, curves)
    writers = {"csv": ranking.to_csv, "markdown": ranking.to_markdown, "latex": ranking.to_latex}
    print_result(writers[format]() if format in writers else str(ranking))
    if page:
        log.info(f"The page is {page}")
