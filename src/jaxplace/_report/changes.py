"""A comparison of two runs, for a terminal, a program or a pull request."""

import json
import re
from collections.abc import Callable, Iterator

from jaxplace._sizes import format_size
from jaxplace._text import plural, printable, table
from jaxplace._trace.comparison import PEAK_WITHOUT_LEAKS, Comparison, Figure
from jaxplace._trace.summary import PEAK, STEP_SECONDS, Entry

_TITLES = {
    PEAK: "peak memory",
    PEAK_WITHOUT_LEAKS: "peak without known leaks",
    "syncs": "syncs",
    "to_device_bytes": "to the accelerator",
    "to_host_bytes": "to the host",
    "between_devices_bytes": "between devices",
    "collective_bytes": "collectives",
    "compiles": "compiles",
    STEP_SECONDS: "predicted time",
}
_MOST_IN_MARKDOWN = 30  # Findings of each kind. A pull request's comment has a limited length.


def _amount(name: str, value: float) -> str:
    if name == STEP_SECONDS:
        return f"{value:.3g} s" if value >= 1 else f"{1000 * value:.3g} ms"
    return format_size(value) if name.endswith("_bytes") else f"{round(value, 2):,g}"


def _change(name: str, value: float) -> str:
    sign = "-" if value < 0 else "+"
    return sign + _amount(name, abs(value))


def _place(entry: Entry) -> str:
    return f"{entry.path}:{entry.line}" if entry.line else entry.path


def _headline(comparison: Comparison) -> str:
    counts = {
        "new finding": comparison.new,
        "fixed finding": comparison.gone,
        "known finding": comparison.kept,
    }
    parts = [plural(len(found), noun) for noun, found in counts.items() if found]
    verdict = ("no regression", "regression", "could not tell")[comparison.status]
    return f"{verdict}: {', '.join(parts)}" if parts else verdict


def _memory_sentence(comparison: Comparison) -> Iterator[str]:
    """Yield a sentence on the change of the peak, if there is one."""
    peaks = (figure for figure in comparison.figures if figure.name in (PEAK, PEAK_WITHOUT_LEAKS))
    if peak := next((peak for peak in peaks if peak.verdict in ("worse", "better")), None):
        size = format_size(abs(peak.new - peak.old))
        way = "more" if peak.new > peak.old else "less"
        yield f"This change needs {size} {way} on each device ({comparison.hardware})."


def _rows(comparison: Comparison) -> Iterator[tuple[Figure, list[str]]]:
    """Yield each figure that is not zero in both runs, with its cells."""
    for figure in comparison.figures:
        if figure.old or figure.new:
            title = _TITLES[figure.name]
            if not figure.name.startswith("peak"):
                title += f" a {figure.per}"
            change = "" if figure.verdict == "same" else _change(figure.name, figure.new - figure.old)
            verdict = "" if figure.verdict == "unjudged" else figure.verdict
            sides = [_amount(figure.name, side) for side in (figure.old, figure.new)]
            yield figure, [title, *sides, f"{change} {verdict}".strip()]


def as_text(comparison: Comparison) -> str:
    rows = [
        f"jaxplace: {_headline(comparison)}",
        *comparison.doubts,
        *comparison.warnings,
        *_memory_sentence(comparison),
    ]
    for label, entries in (("new", comparison.new), ("fixed", comparison.gone)):
        for entry in entries:
            rows += ["", f"{label}  {_place(entry)}  {entry.rule}", f"    {entry.code[:160]}"]
            if label == "new" and entry.message:
                rows.append(f"  {entry.message}")
    figures = list(_rows(comparison))
    heading, *cells = table(["", "old", "new", "change"], [row for _, row in figures]).splitlines()
    rows += ["", heading]
    for (figure, _), row in zip(figures, cells, strict=True):
        rows += [
            row,
            *(f"    {_change(figure.name, by)}  {_place(e)}  {e.code[:80]}" for e, by in figure.lines),
        ]
    return "".join(printable(row) + "\n" for row in rows)


def _code(text: str) -> str:
    """Return a user's text as a Markdown code span, where nothing is a link, a mention or a tag."""
    text = printable(text[:300])
    fence = "`" * (1 + max(map(len, re.findall("`+", text)), default=0))
    return f"{fence} {text} {fence}" if text.strip() else ""


def as_markdown(comparison: Comparison) -> str:
    rows = [f"### jaxplace: {_headline(comparison)}", ""]
    for notice in (*comparison.doubts, *comparison.warnings, *_memory_sentence(comparison)):
        rows += [f"> {_code(notice)}", ""]
    for label, entries in (("New", comparison.new), ("Fixed", comparison.gone)):
        for entry in entries[:_MOST_IN_MARKDOWN]:
            rows.append(f"- **{label}** {_code(entry.rule)} at {_code(_place(entry))}: {_code(entry.code)}")
            if label == "New" and entry.message:
                rows.append(f"  - {_code(entry.message)}")
        if len(entries) > _MOST_IN_MARKDOWN:
            rows.append(f"- and {len(entries) - _MOST_IN_MARKDOWN:,} more")
    figures = list(_rows(comparison))
    rows += [
        "",
        "| | Old | New | Change |",
        "|---|--:|--:|---|",
        *(f"| {' | '.join(r)} |" for _, r in figures),
        "",
    ]
    for figure, (title, *_) in figures:
        rows += [
            f"- {_change(figure.name, by)} {title} at {_code(_place(e))}: {_code(e.code)}"
            for e, by in figure.lines
        ]
    return "\n".join(rows).rstrip() + "\n"


def as_json(comparison: Comparison) -> str:
    def place(entry: Entry) -> dict[str, object]:
        return {"file": entry.path, "line": entry.line or None, "source": entry.code}

    def findings(entries: list[Entry]) -> list[dict[str, object]]:
        return [{"rule": entry.rule, **place(entry), "message": entry.message} for entry in entries]

    report = {
        "version": 1,
        "regression": (False, True, None)[comparison.status],
        "new_findings": findings(comparison.new),
        "fixed_findings": findings(comparison.gone),
        "known_findings": findings(comparison.kept),
        "figures": [
            figure._asdict() | {"lines": [{**place(entry), "change": by} for entry, by in figure.lines]}
            for figure in comparison.figures
        ],
        "warnings": comparison.warnings,
        "doubts": comparison.doubts,
    }
    return json.dumps(report, indent=2) + "\n"


FORMATS: dict[str, Callable[[Comparison], str]] = {"text": as_text, "json": as_json, "markdown": as_markdown}
