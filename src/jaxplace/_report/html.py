"""The report as one HTML file that loads nothing."""

import functools

import jinja2
from markupsafe import Markup, escape

from jaxplace._findings import RULES, find
from jaxplace._model.recording import Recording
from jaxplace._report import wording
from jaxplace._report.charts import Charts
from jaxplace._sizes import format_size
from jaxplace._text import plural, printable
from jaxplace._trace.doubts import doubts
from jaxplace._trace.totals import by_line, totals

_MOST_LINES = 500


def render(recording: Recording) -> str:
    lines = by_line(recording)
    return _template().render(
        recording=recording,
        findings=find(recording),
        doubts=doubts(recording),
        totals=totals(recording),
        lines=lines[:_MOST_LINES],
        lines_left_out=max(0, len(lines) - _MOST_LINES),
        charts=Charts(recording),
    )


def render_embedded(recording: Recording) -> str:
    """For a notebook. The frame keeps our styles and the notebook's apart."""
    return Markup(
        '<iframe title="jaxplace report" sandbox="allow-scripts" style="width:100%;height:40em;border:0" '
        'srcdoc="{}"></iframe>'
    ).format(render(recording))


def _prose(text: str) -> Markup:
    """Escapes `text`, and sets what is between backticks as code."""
    parts = map(escape, printable(text).split("`"))
    return Markup().join(Markup("<code>{}</code>").format(p) if i % 2 else p for i, p in enumerate(parts))


@functools.cache
def _template() -> jinja2.Template:
    environment = jinja2.Environment(
        loader=jinja2.PackageLoader("jaxplace._report"),
        autoescape=True,
        undefined=jinja2.StrictUndefined,
        finalize=lambda value: printable(value) if type(value) is str else value,
        trim_blocks=True,
        lstrip_blocks=True,
    )
    environment.filters.update(size=format_size, duration=wording.duration, prose=_prose, plural=plural)
    environment.globals.update(wording=wording, rules=RULES)
    return environment.get_template("report.html")
