"""The report as one HTML file that loads nothing."""

import collections
import dataclasses
import functools
import os
from collections.abc import Sequence

import jinja2
from markupsafe import Markup, escape

from jaxplace._cost.doubts import doubts
from jaxplace._findings import RULES, find
from jaxplace._model.events import Event
from jaxplace._model.recording import Recording
from jaxplace._report import bottlenecks, causes, diffs, holdings, pictures, times, wording
from jaxplace._report.charts import Charts
from jaxplace._sizes import format_size
from jaxplace._text import plural, printable
from jaxplace._trace import answers
from jaxplace._trace.totals import by_line

_MOST_LINES = 500
_FRAME = Markup(
    '<iframe class="jaxplace" title="jaxplace report" sandbox="allow-scripts" '
    'style="width:100%;height:40em;border:0" srcdoc="{}"></iframe>'
)
# How JupyterLab, VS Code and Colab say which theme is on.
_THEMES = Markup(
    '<style>:is([data-jp-theme-light="false"], .vscode-dark, [theme="dark"]) .jaxplace {color-scheme: dark} '
    ':is([data-jp-theme-light="true"], .vscode-light, [theme="light"]) .jaxplace {color-scheme: light}'
    "</style>"
)


def render(recording: Recording, results: Sequence[answers.Result] = ()) -> str:
    """Return the page. It leads with the `results` of `fit`, if any; `recording` is the detailed one's."""
    findings = find(recording)
    shown = answers.detailed(results)
    if shown:
        findings = wording.besides_verdict(findings)
        # The verdict's limit also allows for what the trace's cannot know beforehand, such as NCCL's buffers.
        processes = [
            dataclasses.replace(process, capacity=shown.limit_bytes) for process in recording.processes
        ]
        recording = dataclasses.replace(recording, processes=processes)
    lines = by_line(recording)
    fullest = wording.fullest(recording)
    if shown and shown.causes:
        held = causes.by_line(shown.causes)
    elif fullest:
        held = holdings.by_line(holdings.holders_of(fullest.memory))
    else:
        held = collections.Counter()
    return _template().render(
        recording=recording,
        results=results,
        shown=shown,
        findings=findings,
        doubts=doubts(recording),
        fullest=fullest,
        held=held,
        scale=_scale(results),
        lines=lines[:_MOST_LINES],
        lines_left_out=max(0, len(lines) - _MOST_LINES),
        charts=Charts(recording),
        roots=_roots(recording),
    )


def _scale(results: Sequence[answers.Result]) -> float:
    """Return the bytes that the whole width of a gauge stands for. All gauges share it."""
    sizes = [1]
    for result in results:
        sizes += [result.peak_bytes, result.limit_bytes, *(fix.peak_bytes or 0 for fix in result.fixes)]
        if result.patch:
            sizes.append(result.patch.original_peak_bytes or 0)
    return 1.04 * max(sizes)  # The line of the largest limit needs some room.


def _roots(recording: Recording) -> list[str]:
    """Return the projects' folders, which the page leaves out of paths, longest first."""
    sites = {tally.site for _, tally in recording.tallies(Event)}
    roots = {
        site.file.removesuffix(site.path) for site in sites if site.path and site.file.endswith(site.path)
    }
    return sorted((root for root in roots if root.count(os.sep) > 1), key=len, reverse=True)


@jinja2.pass_context
def _finalise(context: jinja2.runtime.Context, value: object) -> object:
    """Return a value as the template prints it: text loses its roots, and has its controls escaped."""
    if not isinstance(value, str):
        return value
    for root in context["roots"]:
        value = value.replace(root, "")
    return value if isinstance(value, Markup) else printable(value)


def render_embedded(recording: Recording) -> str:
    """Return the page for a notebook, in a frame that keeps its styles apart and takes the theme."""
    return _FRAME.format(render(recording)) + _THEMES


def _prose(text: str) -> Markup:
    """Escape `text`, and set what is between backticks as code."""
    parts = [escape(part) for part in printable(text).split("`")]
    parts[1::2] = map(Markup("<code>{}</code>").format, parts[1::2])
    return Markup().join(parts)


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("jaxplace._report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=_finalise,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(size=format_size, duration=wording.duration, prose=_prose, plural=plural)
    environment.filters.update(compiler=wording.compiler)
    environment.globals.update(
        bottlenecks=bottlenecks,
        causes=causes,
        diffs=diffs,
        wording=wording,
        pictures=pictures,
        times=times,
        rules=RULES,
    )
    return environment.get_template("report.html")
