"""Showing things in a notebook. IPython is never imported, since a kernel has done that already."""

import html
import sys
from collections.abc import Sequence
from typing import Any

Output = dict[str, str]  # One thing to show, in each of its forms, by media type.


def in_notebook() -> bool:
    """Return whether this process is the kernel of a notebook, as in Jupyter, Colab or VS Code."""
    shell = getattr(sys.modules.get("IPython"), "get_ipython", lambda: None)()
    return hasattr(shell, "kernel")


def framed(page: str, title: str) -> str:
    """Return HTML that shows a whole page, whose styles and scripts cannot reach the notebook's."""
    return (
        f'<iframe sandbox="" title="{html.escape(title)}" srcdoc="{html.escape(page)}" '
        'style="width: 100%; height: 40em; border: 0; resize: vertical; background: white">'
        "</iframe>"
    )


def progress_bars(bars: Sequence[tuple[int, int, str]]) -> Output:
    """Return an output of bars, each from the work done, the total, and a text to go below it."""
    parts = [
        f'<progress value="{done}" max="{total}"></progress><pre>{html.escape(text)}</pre>'
        for done, total, text in bars
    ]
    return {"text/plain": "\n".join(text for _, _, text in bars), "text/html": "".join(parts)}


class LiveOutput:
    """One output of the running cell, which changes in place."""

    def __init__(self) -> None:
        self._handle: Any = None

    def show(self, output: Output) -> None:
        """Show an output instead of the last one."""
        if self._handle is None:
            display = sys.modules["IPython"].display.display
            self._handle = display(output, raw=True, display_id=True)
        else:
            self._handle.update(output, raw=True)
