"""What rewritten code calls. These change nothing, and are replaced once the program imports JAX."""

from typing import Self, TypeVar

T = TypeVar("T")


class _Slices:
    """Returns the index that it is given in brackets."""

    def __getitem__(self, index: T) -> T:
        return index


class Run:
    """One run of a loop."""

    def __init__(self, key: str, is_generator: bool) -> None:
        pass

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *error: object) -> None:
        pass

    def goes_on(self) -> bool:
        return True

    def over(self, iterable: T) -> T:
        return iterable

    over_async = over


def run_of(key: str) -> Run:
    return IDLE


def callee(function: T) -> T:
    return function


def test(key: object, value: T) -> T:
    return value


def is_waived(key: object) -> bool:
    return False


def item(container: object, index: object) -> object:
    return container[index]  # type: ignore[index]


IDLE = Run("", False)
slices = _Slices()
decided = truth = callee
flag = under = storing = test
