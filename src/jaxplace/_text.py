"""Users' text, made safe to show."""

import re

_SUPPRESSION = re.compile(r"#\s*jaxplace:\s*ignore\b(?:\s*\[([^\]]*)\])?")


def printable(text: str) -> str:
    """`text` on one line, with whatever a terminal would act on spelled out as an escape."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else " " if c == "\t" else ascii(c)[1:-1] for c in text)


def plural(count: int, noun: str, nouns: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else nouns or noun + 's'}"


def suppresses(comment: str, rule: str) -> bool:
    """Whether `comment` holds `# jaxplace: ignore[rule]`, or `# jaxplace: ignore` for every rule."""
    return any(
        match[1] is None or rule in (name.strip() for name in match[1].split(","))
        for match in _SUPPRESSION.finditer(comment)
    )
