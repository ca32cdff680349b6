"""The catalogue as Markdown, for `explain`. `python -m jaxplace._report.manual` prints docs/findings.md."""

import textwrap

from jaxplace._catalogue import RULES, Rule

_INTRODUCTION = """\
# Findings

`jaxplace explain NAME` prints the same entries. `# jaxplace: ignore[name]` on the blamed line silences one.
[Reading a report](reports.md#when-a-line-becomes-a-finding) gives the thresholds.

<!-- Generated from src/jaxplace/_catalogue.py by `make docs`. -->
"""


def entry(rule: Rule) -> str:
    commands = [f"`jaxplace {name}`" for name, finds in (("run", rule.run), ("lint", rule.lint)) if finds]
    paragraphs = [f"{rule.summary} Found by {' and '.join(commands)}.", rule.why, f"Fix: {rule.remedy}"]
    return "\n\n".join(
        [
            f"## {rule.name}",
            *(textwrap.fill(text, 100, break_on_hyphens=False) for text in paragraphs),
            f"Bad:\n\n{textwrap.indent(rule.bad, '    ')}",
            f"Good:\n\n{textwrap.indent(rule.good, '    ')}\n",
        ]
    )


def page() -> str:
    return "\n".join([_INTRODUCTION, *map(entry, RULES.values())])


if __name__ == "__main__":
    print(page(), end="")
