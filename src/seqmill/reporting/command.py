"""`seqmill.report`: the ranked table of some runs, and the files that show it."""

import os
from collections.abc import Callable, Iterable
from pathlib import Path

from seqmill.reporting.contents import has_begun
from seqmill.reporting.entries import find_entries
from seqmill.reporting.page import write_charts, write_report
from seqmill.reporting.ranking import Ranking, rank
from seqmill.utils.errors import InputError
from seqmill.utils.escaping import quoted
from seqmill.utils.files import atomic_write, user_path

PathName = str | os.PathLike[str]
_PAGE_ENDINGS = (".html", ".htm")
_TABLE_BY_ENDING: dict[str, Callable[[Ranking], str]] = {
    ".csv": Ranking.to_csv,
    ".md": Ranking.to_markdown,
    ".tex": Ranking.to_latex,
}


def report(
    runs: PathName | Iterable[PathName],
    output: PathName | Iterable[PathName] | None = None,
    curves: PathName | None = None,
) -> Ranking:
    """Return the ranked table of one or more runs, sweeps or other folders of runs.

    Each `output` is a file to write: the page if it ends in `.html`, or the table if it ends in
    `.csv`, `.md` or `.tex`. `curves` is a folder to write each chart to, as an SVG file.
    """
    outputs = _as_paths("output", () if output is None else output)
    for path in outputs:
        is_known = path.suffix.lower() in (*_PAGE_ENDINGS, *_TABLE_BY_ENDING)
        if not is_known or not path.parent.is_dir() or path.is_dir():
            raise InputError(
                f"--output {path}: name an .html, .csv, .md or .tex file in a folder that exists"
            )
    if curves is not None and user_path(curves).exists() and not user_path(curves).is_dir():
        raise InputError(f"--curves {curves} is a file; name a folder")
    entries = find_entries(_as_paths("runs", runs))
    ranking = rank(entries)
    begun = [entry.path for entry in entries if has_begun(entry.path)]
    for path in outputs:
        if path.suffix.lower() in _PAGE_ENDINGS:
            is_one_run = len({entry.path for entry in entries}) == 1 and begun
            write_report(begun, path, ranking=None if is_one_run else ranking)
        else:
            with atomic_write(path) as tmp_path:
                tmp_path.write_bytes(f"{_TABLE_BY_ENDING[path.suffix.lower()](ranking)}\n".encode())
    if curves is not None:
        write_charts(begun, user_path(curves))
    return ranking


def _as_paths(name: str, given: object) -> list[Path]:
    """Return an argument that is one path or several as a list, and raise if it is neither."""
    paths = []
    for path in given if isinstance(given, Iterable) and not isinstance(given, str) else [given]:
        if not isinstance(path, str | os.PathLike):
            raise InputError(f"{name} should be a path or a list of paths, not {quoted(path)}")
        paths.append(user_path(path))
    return paths
