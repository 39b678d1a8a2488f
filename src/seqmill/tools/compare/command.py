"""`seqmill.compare`: from outputs and references to a `Comparison`."""

import os
from collections.abc import Iterable, Mapping, Sequence

from seqmill.data.tables.columns import Kind
from seqmill.metrics.conventions import Conventions
from seqmill.metrics.significance import BYTES_PER_LINE, SCORERS, Estimates
from seqmill.metrics.subwords import MarkCounts
from seqmill.metrics.text import conventions_of
from seqmill.recipe.section import check_language
from seqmill.tools.compare.page import Page
from seqmill.tools.compare.reading import FileName, Inputs, Output, Reader, Reference, read_options
from seqmill.tools.compare.result import Comparison, System
from seqmill.utils.errors import InputError
from seqmill.utils.escaping import shown
from seqmill.utils.files import user_path
from seqmill.utils.memory import process_bytes

_DEFAULT_METRICS = ("bleu", "chrf")


def compare(
    outputs: Mapping[str, Output] | Iterable[Output] | FileName,
    *references: Reference,
    metrics: str | Sequence[str] | None = None,
    language: str | None = None,
    html: FileName | None = None,
    column: str | None = None,
    reference_column: str | Sequence[str] | None = None,
    input_format: Kind | None = None,
    delimiter: str | None = None,
    quoted: bool | None = None,
    encoding: str = "utf-8",
) -> Comparison:
    """Score systems' outputs, and test whether each differs from the first by more than chance.

    `outputs` is a list of systems, or a mapping from their names. Each system, and each of the
    `references`, is a file or a list of strings. In a list of references, an item may be a list of
    several for its line. The keywords are the options of `seqmill compare`.
    """
    names = _checked_metrics(metrics)
    _check_language(language)
    reading = read_options(encoding, delimiter, quoted, input_format)
    systems = [outputs] if isinstance(outputs, str | os.PathLike) else outputs
    inputs = Reader(reading, column, _listed(reference_column)).read(systems, references)
    _check_fits(len(inputs.references))
    conventions = conventions_of(inputs.references, language)
    scorers = [SCORERS[name](conventions) for name in names]
    inputs, notes = _as_scored(inputs, conventions)
    page = None if html is None else Page(user_path(html), inputs.files, inputs.references)

    first_names: dict[tuple[str, ...], str] = {}
    originals = {x: first_names.setdefault(tuple(y), x) for x, y in inputs.systems.items()}
    distinct = {name: texts for texts, name in first_names.items()}
    results: dict[str, Estimates] = {}
    for scorer in scorers:
        results |= scorer.test(list(distinct.values()), inputs.references)
    comparison = Comparison(
        tuple(_system(x, y, list(distinct).index(y), results) for x, y in originals.items()),
        {metric: result.signature for metric, result in results.items()},
        len(inputs.references),
        tuple(notes),
    )
    if page is not None:
        is_chinese = conventions.bleu_tokenizer == "zh"  # A browser chooses the font by this.
        page.write(comparison, distinct, scorers, language or ("zh" if is_chinese else ""))
    return comparison


def _listed(names: str | Sequence[str] | None) -> list[str]:
    """Return a name, several or none as a list."""
    return [names] if isinstance(names, str) else list(names or ())


def _checked_metrics(metrics: str | Sequence[str] | None) -> list[str]:
    """Return the metrics' names in lower case without repeats, or raise if one is unknown."""
    names = [str(name).lower() for name in _listed(metrics) or _DEFAULT_METRICS]
    for name in names:
        if name not in SCORERS:
            raise InputError(f"--metric {shown(name)}: should be one of {', '.join(SCORERS)}")
    return list(dict.fromkeys(names))


def _check_language(language: str | None) -> None:
    """Raise unless `language` is None or the code of one language."""
    try:
        if language is not None:
            check_language(str(language))
    except ValueError as error:
        raise InputError(f"--language {shown(language)}: {error}") from None


def _check_fits(lines: int) -> None:
    """Raise if memory cannot hold the resamples of this many lines."""
    if lines * BYTES_PER_LINE > process_bytes():
        raise InputError(
            f"resampling {lines:,} lines needs about {lines * BYTES_PER_LINE / 1e9:,.1f} GB, which "
            f"is over the limit of {process_bytes() / 1e9:,.1f} GB of memory here; compare fewer"
        )


def _as_scored(inputs: Inputs, conventions: Conventions) -> tuple[Inputs, list[str]]:
    """Return the texts in the form that `generate --reference` scores, and notes on any change."""
    notes = ["Accents were composed, as in NFC."] if conventions.is_decomposed else []
    references = [tuple(map(conventions.prepared, texts)) for texts in inputs.references]
    systems, marks_found = {}, {}
    for name, given in inputs.systems.items():
        outputs = list(map(conventions.prepared, given))
        counts = MarkCounts()
        counts.add((output, *texts) for output, texts in zip(outputs, references, strict=True))
        marks = counts.marks()
        systems[name] = list(map(marks.join, outputs)) if marks else outputs
        if marks:
            marks_found[marks.sign] = marks
    for sign, marks in marks_found.items():
        references = [tuple(map(marks.join, texts)) for texts in references]
        notes.append(f"Subwords were joined at {sign}.")
    return Inputs(systems, references, inputs.files), notes


def _system(name: str, original: str, index: int, results: Mapping[str, Estimates]) -> System:
    """Return a system's results, which are those of the distinct system `original` at `index`."""
    estimates = {metric: result.systems[index] for metric, result in results.items()}
    copies_the_first = index == 0 and name != original
    return System(
        name,
        scores={metric: x.score for metric, x in estimates.items()},
        ci={metric: x.ci for metric, x in estimates.items()},
        p={metric: 1.0 if copies_the_first else x.p for metric, x in estimates.items()},
        identical_to=None if name == original else original,
    )
