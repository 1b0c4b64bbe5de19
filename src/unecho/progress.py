"""Show what a run is doing: a bar in a terminal or notebook, and plain lines when piped."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from importlib.util import find_spec

from rich import progress
from rich.console import Console
from rich.text import Text


class Progress:
    def __init__(self, quiet: bool = False) -> None:
        self._console = Console(stderr=True, quiet=quiet)
        has_widgets = self._console.is_jupyter and find_spec("ipywidgets") is not None
        self._live = not quiet and (self._console.is_terminal or has_widgets)

    def say(self, message: str) -> None:
        self._console.print(Text(printable(message), style="dim"), soft_wrap=True)

    @contextmanager
    def bar(self, total: int, done: int = 0) -> Iterator[Callable[[int], None]]:
        """Yields a function that advances the bar."""
        if not self._live:
            yield lambda _count: None
            return
        columns = progress.BarColumn(), progress.TaskProgressColumn(), progress.TimeRemainingColumn()
        with progress.Progress(*columns, console=self._console, transient=True, refresh_per_second=2) as bars:
            task = bars.add_task("", total=total, completed=done)
            yield lambda count: bars.advance(task, count)


def printable(text: str) -> str:
    """Spell out control characters, so that users' text cannot drive the terminal."""
    return "".join(c if c.isprintable() or c == "\n" else c.encode("unicode_escape").decode() for c in text)
