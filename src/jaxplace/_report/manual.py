"""Writes a finding's explanation as Markdown, for `explain` and the docs."""

import textwrap

from jaxplace._findings.rule import Rule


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
