"""Prepares a check's message when the check is made, and completes it if the check fails."""

import dataclasses
import re
import string
from collections.abc import Mapping
from typing import cast

import jax
import numpy as np

from jaxplace._runtime import stack
from jaxplace._types import HostArray

_LARGEST_WHOLE_VALUE = 64
_formatter = string.Formatter()


@dataclasses.dataclass(frozen=True)
class _Field:
    """A placeholder, such as `{loss:.3f}`."""

    expression: str
    spec: str = ""
    conversion: str | None = None

    @property
    def name(self) -> str:
        return re.split(r"[.\[]", self.expression)[0]

    def fill(self, values: Mapping[str, object]) -> str:
        """Return the placeholder's text, given the values by name."""
        value = _formatter.convert_field(
            _formatter.get_field(self.expression, (), values)[0], self.conversion
        )
        if not isinstance(value, np.ndarray | np.generic):
            return format(value, self.spec)
        if not self.spec:
            return str(value)  # Unlike format, which would show a float32 with a float64's digits.
        return np.array2string(np.asarray(value), formatter={"all": self._format_element})

    def _format_element(self, element: object) -> str:
        return format(cast(np.generic, element).item(), self.spec)


class Site:
    """One call of `check`. Whatever is known on the host is written out at once, as it may change later."""

    def __init__(self, message: str, values: dict[str, object], shape: tuple[int, ...]) -> None:
        self.line = _calling_line()
        self.arrays: tuple[str, ...] = ()  # The values that the device must report.
        self._elementwise: dict[str, HostArray] = {}
        self._parts: list[str | _Field] = []
        shown = dict(values)  # With zeros for what is not known yet, so that a bad format raises now.
        too_large = {}
        for name, value in values.items():
            if isinstance(value, jax.Array) and (value.shape == shape or value.size <= _LARGEST_WHOLE_VALUE):
                self.arrays += (name,)
                shown_shape = () if value.shape == shape else value.shape
                shown[name] = np.zeros(shown_shape, value.dtype)
            elif isinstance(value, jax.Array):
                too_large[name] = f"{value.dtype}{list(value.shape)}"
            elif isinstance(value, np.ndarray) and shape and value.shape == shape:
                self._elementwise[name] = value.copy() if value.flags.writeable else value
                shown[name] = np.zeros((), value.dtype)
            elif any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(value)):
                raise TypeError(
                    f"The check at {self} was given {name}, a {type(value).__name__} of arrays. "
                    "Pass each array under a name of its own."
                )
        for part in self._parse(message, shown):
            if isinstance(part, _Field):
                text = too_large.get(part.name) or self._format(part, shown)
                if part.name not in (*self.arrays, *self._elementwise):
                    part = text
            self._parts.append(part)

    def __repr__(self) -> str:
        return self.line

    def _parse(self, message: str, values: dict[str, object]) -> list[str | _Field]:
        """Return the parts of `message`, followed by any value that it does not mention."""
        parts: list[str | _Field] = []
        try:
            for text, expression, spec, conversion in _formatter.parse(message):
                parts.append(text)
                if expression is not None:
                    parts.append(_Field(expression, (spec or "").format_map(values), conversion))
        except (KeyError, ValueError) as error:
            raise ValueError(
                f"The message of the check at {self} is not a valid format string: {error}. "
                "Write a literal brace twice."
            ) from None
        mentioned = {part.name for part in parts if isinstance(part, _Field)}
        if unknown := mentioned - set(values):
            raise ValueError(
                f"The message of the check at {self} has no value for {{{min(unknown)}}}. "
                "Pass each value by keyword, and write a literal brace twice."
            )
        for name in values:
            if name not in mentioned:
                parts += [f" [{name}=", _Field(name), "]"]
        return parts

    def _format(self, field: _Field, values: dict[str, object]) -> str:
        """Fill in a placeholder, and raise a clear error if its format does not suit its value."""
        try:
            return field.fill(values)
        except (AttributeError, LookupError, TypeError, ValueError) as error:
            raise ValueError(f"The check at {self} cannot format {{{field.expression}}}: {error}.") from None

    def message(self, failure: "Failure") -> str:
        """Return the user's message, with the values of this failure filled in."""
        values = {name: array[failure.index] for name, array in self._elementwise.items()}
        values.update(zip(self.arrays, failure.values, strict=True))
        return "".join(part if isinstance(part, str) else part.fill(values) for part in self._parts)


@dataclasses.dataclass(frozen=True)
class Failure:
    """Where and how a check failed."""

    site: Site
    positions: tuple[tuple[str, int], ...] = ()  # In the enclosing loops and `shard_map`s, by their labels.
    lane: tuple[int, ...] = ()  # In the enclosing `vmap`s.
    index: tuple[int, ...] = ()  # Of the first element of the predicate that was false.
    failed: int = 1  # How many elements were false.
    size: int = 1  # Of the predicate.
    values: tuple[HostArray, ...] = ()  # One for each of `site.arrays`.


def describe(failure: Failure, function: str | None = None, call: int = 0) -> str:
    """Return the text of a `CheckError`."""
    lines = [f"{failure.site}: check failed: {failure.site.message(failure)}"]
    where = [f"call {call} of {function}()"] if function else []
    where += [f"{label} {position}" for label, position in failure.positions]
    if failure.lane:
        lane = failure.lane[0] if len(failure.lane) == 1 else failure.lane
        where.append(f"vmap lane {lane}")
    if where:
        lines.append(f"in {', '.join(where)}")
    if failure.index:
        lines.append(
            f"first at index {list(failure.index)}; {failure.failed:,} of {failure.size:,} elements failed"
        )
    elif failure.lane:
        lines.append(f"{failure.failed:,} of {failure.size:,} lanes failed")
    return "\n  ".join(lines)


def _calling_line() -> str:
    """Return the line that called `check`, whether it is the user's or a library's."""
    frame = next(stack.frames(stack.Owner.USER, stack.Owner.LIBRARY), None)
    return "an unknown line" if frame is None else f"{frame.f_code.co_filename}:{frame.f_lineno}"
