"""The report as one HTML file that loads nothing."""

import dataclasses
import functools
import os
import re
from collections.abc import Sequence

import jinja2
from markupsafe import Markup, escape

from jaxplace._cost.doubts import doubts
from jaxplace._findings import RULES, find
from jaxplace._model.events import Event
from jaxplace._model.recording import Recording
from jaxplace._report import absent, causes, choices, fixes, pictures, summary, times, wording
from jaxplace._report.charts import Charts, scatter
from jaxplace._sizes import format_size
from jaxplace._text import plural, printable
from jaxplace._trace.answers import Answer, chosen

_MOST_LINES = 500
_DIFF_STYLES = {"--- a/": "header", "+++ b/": "header", "@": "header", "+": "added", "-": "removed"}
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


def render(recording: Recording, answers: Sequence[Answer] = ()) -> str:
    """Return the page. It leads with the `answers` of `fit`, if any; `recording` is the chosen one's."""
    shown = chosen(answers)
    if shown:
        urgent, others = wording.by_urgency(shown.findings)
        # The verdict's limit also allows for what the trace's cannot know beforehand, such as NCCL's buffers.
        processes = [
            dataclasses.replace(process, capacity=shown.limit_bytes) for process in recording.processes
        ]
        recording = dataclasses.replace(recording, processes=processes)
    lines = pictures.lines(recording, shown.causes if shown else [])
    return _template().render(
        recording=recording,
        answers=answers,
        shown=shown,
        edited=next((answer for answer in answers if answer.patch), shown),
        findings=urgent + others if shown else find(recording),
        doubts=doubts(recording),
        fullest=wording.fullest(recording),
        lines=lines[:_MOST_LINES],
        lines_left_out=max(0, len(lines) - _MOST_LINES),
        charts=Charts(recording),
        roots=_roots(recording),
    )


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
    if not isinstance(value, str) or isinstance(value, Markup):
        return value
    for root in context["roots"]:
        value = value.replace(root, "")
    return printable(value)


def render_embedded(recording: Recording) -> str:
    """Return the page for a notebook, in a frame that keeps its styles apart and takes the theme."""
    return _FRAME.format(render(recording)) + _THEMES


@jinja2.pass_context
def _prose(context: jinja2.runtime.Context, text: str) -> Markup:
    """Escape `text`, and set what is between backticks as code."""
    parts = [escape(part) for part in str(_finalise(context, text)).split("`")]
    parts[1::2] = map(Markup("<code>{}</code>").format, parts[1::2])
    return Markup().join(parts)


def _verbatim(text: str) -> Markup:
    """Escape code so that it can be copied exactly. A browser would drop a bare carriage return."""
    return Markup(re.sub(r"[\x00-\x08\x0b-\x1f]", lambda control: f"&#{ord(control[0])};", escape(text)))


def _diff(text: str) -> Markup:
    """Colour the lines of a unified diff."""
    rows = []
    for row in re.findall(r"[^\n]*\n", text):
        style = next((style for start, style in _DIFF_STYLES.items() if row.startswith(start)), "")
        rows.append(Markup('<span class="{}">{}</span>').format(style, _verbatim(row)))
    return Markup().join(rows)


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
    environment.filters.update(compiler=wording.compiler, diff=_diff, verbatim=_verbatim)
    environment.globals.update(absent=absent, causes=causes, choices=choices, fixes=fixes, pictures=pictures)
    environment.globals.update(summary=summary, times=times, wording=wording, rules=RULES, scatter=scatter)
    return environment.get_template("report.html")
