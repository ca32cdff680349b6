"""Users' text, made safe to show."""


def printable(text: str) -> str:
    """`text` on one line, with whatever a terminal would act on spelled out as an escape."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else " " if c == "\t" else ascii(c)[1:-1] for c in text)


def plural(count: int, noun: str, nouns: str | None = None) -> str:
    return f"{count:,} {noun if count == 1 else nouns or noun + 's'}"
