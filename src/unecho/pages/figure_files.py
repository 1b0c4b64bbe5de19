"""Charts as SVG, PDF or PNG. Kaleido draws them in Chrome, with the script that a report uses."""

from collections.abc import Sequence
from pathlib import Path
from tempfile import TemporaryDirectory

from plotly.graph_objects import Figure

from unecho.errors import UnechoError, first_line, requiring_extra

_FORMATS = ("svg", "pdf", "png")
_WIDTH, _PNG_SCALE = 800, 3  # over 300 dots an inch, across a page
# Kaleido prints a PDF with margins on a page of the figure's size, which cuts off the lower axis's title.
_NO_MARGINS = 'document.head.insertAdjacentHTML("beforeend", "<style>@page { margin: 0 }</style>");'


def rendered(figures: Sequence[Figure], form: str) -> list[bytes]:
    if form not in _FORMATS:
        raise UnechoError(f"Cannot write figures as {form!r}. Choose from {', '.join(_FORMATS)}.")
    with requiring_extra("figures"):
        import kaleido
        from kaleido import errors
    options = {"format": form, "width": _WIDTH, "scale": _PNG_SCALE if form == "png" else 1}
    with TemporaryDirectory(prefix="unecho-") as scratch:
        paths = [Path(scratch, f"{number}.{form}") for number in range(len(figures))]
        jobs = [
            {"fig": figure.to_dict(), "path": path, "opts": options | {"height": figure.layout.height}}
            for figure, path in zip(figures, paths, strict=True)
        ]
        script = Path(scratch, "margins.js")
        script.write_text(_NO_MARGINS)
        # MathJax would be fetched from the web, and would read a user's dollar signs as TeX.
        page = kaleido.PageGenerator(mathjax=False, others=[script])
        try:
            kaleido.write_fig_from_object_sync(jobs, kopts={"page_generator": page}, cancel_on_error=True)
        except errors.ChromeNotFoundError:
            raise UnechoError(
                "Figures are drawn in Chrome or Chromium, and neither was found. Install one, name it in "
                "BROWSER_PATH, or run kaleido_get_chrome."
            ) from None
        except (
            errors.BrowserFailedError,
            errors.BrowserClosedError,
            errors.KaleidoError,
            TimeoutError,
        ) as error:
            raise UnechoError(f"The browser could not draw the figures: {first_line(error)}") from None
        return [path.read_bytes() for path in paths]
