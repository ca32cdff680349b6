"""Marks the errors that the hardware would raise too, so that a report can quote one that ends the program.

Other errors' messages are kept out of a trace, as they may show an array's values.
"""

_MARK = "_jaxplace_refusal"


def mark(error: Exception) -> None:
    """Mark `error` as one that the real hardware would also raise."""
    setattr(error, _MARK, True)


def behind(error: BaseException | None) -> BaseException | None:
    """Return the marked error that `error` is, or was raised from. Return None if there is none."""
    seen = set()
    while error is not None and not hasattr(error, _MARK) and id(error) not in seen:
        seen.add(id(error))
        error = error.__cause__
    return error if hasattr(error, _MARK) else None
