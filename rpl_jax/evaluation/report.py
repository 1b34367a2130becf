"""A self-contained HTML report of metrics and plots."""

import html
import io
import warnings
from collections.abc import Iterator, Mapping, Sequence
from itertools import islice
from typing import TYPE_CHECKING

import numpy as np

from rpl_jax.core.text import escape_control_characters
from rpl_jax.core.writing import PathLike, write_file_atomically
from rpl_jax.evaluation.outcome import Outcome, build_metrics_table

if TYPE_CHECKING:
    from matplotlib.figure import Figure

_MAX_PLOTTED_SYSTEMS = 10
_PAGE_TEMPLATE = """<!doctype html>
<html lang="en">
<meta charset="utf-8">
<meta name="viewport" content="width=device-width, initial-scale=1">
<title>Speaker identification report</title>
<style>
body {{ font: 16px/1.5 system-ui, sans-serif; color: #1a1a1a; background: white;
       max-width: 76rem; margin: 2rem auto; padding: 0 1rem; overflow-wrap: anywhere }}
h2 {{ margin-top: 2.5rem; border-bottom: 1px solid #ddd }}
table {{ display: block; overflow-x: auto; border-collapse: collapse; white-space: nowrap;
        font-size: 14px; font-variant-numeric: tabular-nums }}
th, td {{ text-align: left; padding: 0.3rem 0.7rem; border-bottom: 1px solid #e6e6e6 }}
section {{ display: grid; grid-template-columns: repeat(auto-fill, minmax(min(28rem, 100%), 1fr));
          gap: 1.5rem }}
figure {{ margin: 0; break-inside: avoid }}
figcaption {{ font-weight: 600 }}
svg {{ width: 100%; height: auto }}
</style>
<h1>Speaker identification report</h1>
{body}
</html>
"""


def write_report(
    path: PathLike,
    outcomes: Mapping[str, Outcome],
    *,
    table: Sequence[Sequence[str]] | None = None,
    caption: str = "",
    overwrite: bool = False,
) -> None:
    """Write a self-contained HTML page with a table and every plot that `outcomes` support.

    Args:
        path: The output file.
        outcomes: The outcome of each system, by name. Only the first 10 are plotted.
        table: Rows of text, with the header first. The default is the metrics of `outcomes`.
        caption: A paragraph to show above the table.
        overwrite: Whether to replace an existing file.

    Raises:
        InputError: If `path` exists and `overwrite` is False, or `path` cannot be written.
    """
    if not table:
        table = build_metrics_table({name: outcome.figures() for name, outcome in outcomes.items()})
    header, *rows = table
    plotted_outcomes = dict(islice(outcomes.items(), _MAX_PLOTTED_SYSTEMS))
    if len(plotted_outcomes) < len(outcomes):
        caption += (
            f" Only the first {len(plotted_outcomes)} of {len(outcomes)} systems are plotted."
        )
    body = [
        _render_element("p", caption.replace("\n", " ")),
        "<table>",
        _render_row("th", header),
        *(_render_row("td", row) for row in rows),
        "</table>",
    ]
    for heading, figures in _iterate_sections(plotted_outcomes):
        if figures:
            body += [_render_element("h2", heading), "<section>"]
            body += [_render_figure(title, figure) for title, figure in figures.items()]
            body.append("</section>")
    with write_file_atomically(path, overwrite=overwrite) as temporary_path:
        temporary_path.write_text(_PAGE_TEMPLATE.format(body="\n".join(body)), "utf-8")


def _iterate_sections(outcomes: Mapping[str, Outcome]) -> Iterator[tuple[str, dict[str, "Figure"]]]:
    """Yield the heading of each section, and its figures by title."""
    from rpl_jax.evaluation import plots

    curves = {}
    if any(outcome.trial_curve() for outcome in outcomes.values()):
        curves["Verification trials (DET)"] = plots.det_curves(outcomes)
    if any(outcome.oscr_curve() for outcome in outcomes.values()):
        curves["Open-set identification (OSCR)"] = plots.oscr_curves(outcomes)
    yield "Operating curves", curves
    for name, outcome in outcomes.items():
        figures = {
            "Score distributions": plots.score_distributions(outcome),
            "Errors per speaker, worst first": plots.speaker_errors(outcome),
        }
        if _has_values(outcome.losses):
            figures["Loss curves"] = plots.loss_curves(outcome)
        if _has_values(outcome.oscrs) and _has_values(outcome.variances):
            figures["Candidates and their selection"] = plots.selection(outcome)
        if _has_values(outcome.spectra):
            figures["Eigenvalue spectra"] = plots.plot_spectra(outcome)
        yield name, figures


def _has_values(array: np.ndarray | None) -> bool:
    return array is not None and array.size > 0


def _render_figure(title: str, figure: "Figure") -> str:
    """Return `figure` as inline SVG in an HTML figure element."""
    from matplotlib import rc_context

    buffer = io.StringIO()
    empty_metadata = dict.fromkeys(["Creator", "Date", "Format", "Type"])
    # Text is not converted to paths, so the browser renders scripts that Matplotlib's fonts lack.
    with rc_context({"svg.fonttype": "none", "svg.hashsalt": title}), warnings.catch_warnings():
        warnings.filterwarnings("ignore", "Glyph .* missing|Matplotlib currently does not support")
        figure.savefig(buffer, format="svg", metadata=empty_metadata)
    document = buffer.getvalue()
    svg_element = document[document.index("<svg") :]
    return f"<figure>{_render_element('figcaption', title)}{svg_element}</figure>"


def _render_row(cell_tag: str, cells: Sequence[str]) -> str:
    return f"<tr>{''.join(_render_element(cell_tag, cell) for cell in cells)}</tr>"


def _render_element(tag: str, text: str) -> str:
    return f"<{tag}>{html.escape(escape_control_characters(text))}</{tag}>"
