"""Parses `--data NAME=SHAPES`, which declares data that is not on this machine."""

import difflib
import math
import os
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from decimal import Decimal
from typing import NamedTuple, NoReturn, TypeAlias, TypeVar

T = TypeVar("T")

EXAMPLES = (
    "data/train.bin=uint16[9e9]",
    "input_pipeline.create_split=5004 * {image: float32[256,224,224,3], label: int32[256]}",
)
# A suggested flag may have these.
PLACEHOLDERS = ("N", "LENGTH", "DTYPE", "SHAPE", "SHAPES", "COLUMN", "VOCABULARY")
LONGEST_TEXT = 10**8  # Characters. Unlike an array, a string takes memory.
_LARGEST_ARRAY = 10**17  # Elements. NumPy counts an array's bytes in 63 bits.
_DEEPEST = 20

_SIZES = {"float": (16, 32, 64), "bfloat": (16,), "complex": (64, 128)}
_SIZES |= dict.fromkeys(("int", "uint"), (4, 8, 16, 32, 64))
_PREFIXES = {"float": ("f", "fp"), "bfloat": ("bf",), "complex": ("c",), "int": ("i", "s"), "uint": ("u",)}
_DTYPES = {
    f"{prefix}{bits}": f"{kind}{bits}"
    for kind, sizes in _SIZES.items()
    for bits in sizes
    for prefix in (kind, *_PREFIXES[kind])
    if bits != 4 or prefix == kind  # To NumPy, `i4` is four bytes.
}
_DTYPES |= dict.fromkeys(("bool", "bool_", "pred"), "bool")
_DTYPES |= {name: f"float8_{kind}" for kind in ("e4m3fn", "e5m2") for name in (f"float8_{kind}", f"f8{kind}")}
_ALIASES = {"tfds": "tensorflow_datasets", "ocp": "orbax.checkpoint", "np": "numpy", "tf": "tensorflow"}
_CONSTANTS = {"none": None, "true": True, "false": False}
_TOKEN = re.compile(r"""'[^']*'|"[^"]*"|\d[\d_.]*e[+-]\d+|\d+(?=x\b)|[\w./-]+|\S""", re.IGNORECASE)
_NUMBER = re.compile(r"-?\d[\d_]{0,30}(\.\d{0,30})?(e[+-]?\d{1,2})?", re.IGNORECASE)


@dataclass(frozen=True)
class Array:
    dtype: str  # NumPy's name for it.
    shape: tuple[int, ...]


@dataclass(frozen=True)
class Text:
    length: int  # In characters.


@dataclass(frozen=True)
class Tokenizer:
    vocabulary: int


@dataclass(frozen=True)
class Like:
    """Arrays like those in one of the call's arguments, as a checkpoint's reader returns."""

    argument: str


@dataclass(frozen=True)
class OnDevice:
    """JAX's arrays in place of NumPy's."""

    shapes: "Shapes"


@dataclass(frozen=True)
class Repeated:
    """A sequence of items that are alike."""

    count: int | None  # None if it is endless.
    item: "Shapes"


# One of the classes above, a dict, list or tuple of shapes, or any other value, which stands for itself.
Shapes: TypeAlias = object


class Declaration(NamedTuple):
    """One declaration. A name such as `train.bin` could be a file's or a function's, and serves as both."""

    name: str
    text: str  # Its shapes, as they were written.
    folder: str  # What a relative path starts from.
    is_required: bool = True  # Those of pyproject.toml are not, as they serve all of a project's scripts.

    @property
    def shapes(self) -> Shapes:
        return _Parser(self.text).parse()

    @property
    def function(self) -> str | None:
        """The full dotted name, or None if this can only be a path."""
        name = re.sub(r"(\.py)?::?", ".", self.name.removesuffix("()")).removeprefix("__main__.")
        first, *rest = name.split(".")
        if not all(part.isidentifier() for part in (first, *rest)):
            return None
        return ".".join([_ALIASES.get(first, first) if rest else first, *rest])

    @property
    def is_glob(self) -> bool:
        return bool(re.search(r"[*?]|\[.+\]", self.name))


def from_flag(flag: str, folder: str) -> Declaration:
    """Parse `NAME=SHAPES`. Raises ValueError, with the cause."""
    flag = _unquoted(flag)
    equals = flag.partition("{")[0].rfind("=")  # A path may have one too, as in `split=train/`.
    if equals < 0:
        raise ValueError("it has no `=` between a name and its shapes.")
    return declare(flag[:equals], flag[equals + 1 :], folder)


def declare(name: str, text: str, folder: str, is_required: bool = True) -> Declaration:
    """Return a declaration that is known to parse. Raises ValueError, with the cause."""
    declaration = Declaration(_unquoted(name), " ".join(_unquoted(text).split()), folder, is_required)
    if not declaration.name:
        raise ValueError("it has no name before the `=`.")
    if "://" in declaration.name:
        raise ValueError("a URL cannot be declared. Declare the function that reads it.")
    if not declaration.name.isprintable():
        raise ValueError("its name has a control character. Write a Windows path with `/`.")
    _Parser(declaration.text).parse()
    return declaration


def function_to_declare(module: str, qualified_name: str) -> str | None:
    """Return the name by which to declare a function of the user's, unless it may be the whole program."""
    name = qualified_name.replace("<locals>.", "").removesuffix(".__init__")
    if re.search(r"<|^$|^(main|run)|(^|\.)train(?!\w*(data|load|batch|set|iter))", name):
        return None
    return f"{module}.{name}"


def absolute(path: str, folder: str) -> str:
    """Return a path as an absolute one. One that was written for Windows becomes what WSL calls it."""
    path = re.sub(r"^([A-Za-z]):/", lambda drive: f"/mnt/{drive[1].lower()}/", path.replace("\\", "/"))
    return os.path.normpath(os.path.join(folder, os.path.expanduser(path)))


def _unquoted(text: str) -> str:
    """Remove the spaces around some text, and any quotes that a shell has left there."""
    text = text.strip().removeprefix("\ufeff")
    is_quoted = len(text) > 1 and text[0] in "'\"‘“" and text[-1] in "'\"’”"  # noqa: RUF001
    return text[1:-1].strip() if is_quoted else text


class _Parser:
    """A recursive descent over the tokens of SHAPES."""

    def __init__(self, text: str) -> None:
        self._tokens = ["", *reversed(_TOKEN.findall(text))]  # The next is the last, and "" is the end.

    def parse(self) -> Shapes:
        found = [self._value(_DEEPEST)]
        while self._accept(","):  # A tuple needs no brackets, as in Python.
            found.append(self._value(_DEEPEST))
        if self._tokens[-1] == "*":
            raise ValueError("a count comes first, as in `100 * float32[8]`.")
        self._expect("")
        return found[0] if len(found) == 1 else tuple(found)

    def _accept(self, *tokens: str) -> str | None:
        return self._take() if self._tokens[-1] in tokens else None

    def _take(self) -> str:
        return self._tokens.pop() if len(self._tokens) > 1 else ""

    def _expect(self, token: str) -> None:
        if self._accept(token) is None:
            _refuse(self._tokens[-1], f"`{token}`" if token else "the end")

    def _until(self, closer: str, read: Callable[[], T]) -> Iterator[T]:
        """Yield the items between commas, up to a closing bracket."""
        while not self._accept(closer):
            yield read()
            if not self._accept(","):
                self._expect(closer)
                return

    def _value(self, depth: int) -> Shapes:
        if not depth:
            raise ValueError(f"it is nested more than {_DEEPEST} deep.")
        token = self._take()
        word = token.lower()
        if token[:1].isalnum() and self._accept("*", "x", "×"):  # noqa: RUF001
            return Repeated(None if word == "inf" else _size(token), self._value(depth - 1))
        if token == "{":
            return dict(self._until("}", lambda: (self._key(), self._value(depth - 1))))
        if token == "[":
            return list(self._until("]", lambda: self._value(depth - 1)))
        if token == "(":
            items = tuple(self._until(")", lambda: self._value(depth - 1)))
            return items[0] if len(items) == 1 and isinstance(items[0], Repeated) else items
        if _NUMBER.fullmatch(token):
            _refuse_thousands(token, self._tokens[-2] if self._tokens[-1] == "," else "")
            return float(token) if "." in token or "e-" in word else int(Decimal(token))
        if word in _CONSTANTS:
            return _CONSTANTS[word]
        if len(token) > 1 and token[0] in "'\"":
            return token[1:-1]
        if word == "device" and self._tokens[-1] == "(":
            inside = self._value(depth - 1)
            return OnDevice(inside[0] if isinstance(inside, tuple) and len(inside) == 1 else inside)
        if word == "like":
            self._expect("(")
            argument = self._take()
            self._expect(")")
            return Like(argument)
        if token in PLACEHOLDERS or not token[:1].isalpha():
            _refuse(token, "a type, such as `float32[8,128]`,")
        return self._typed(word.rpartition(".")[2])  # As in `jnp.float32`.

    def _key(self) -> str:
        key = self._take()
        if key in PLACEHOLDERS or not re.search(r"\w", key):
            _refuse(key, "a key")
        if not self._accept("="):
            self._expect(":")
        return key.strip("'\"")

    def _typed(self, name: str) -> Shapes:
        """Parse the sizes that follow the name of a type."""
        closer = {"[": "]", "(": ")"}.get(self._accept("[", "(") or "")
        sizes = tuple(self._until(closer, lambda: _size(self._take()))) if closer else ()
        if name in ("str", "string", "tokenizer", "tokeniser"):
            if len(sizes) != 1:
                raise ValueError("text is as in `str[2000]`, and a tokeniser as in `tokenizer[50257]`.")
            if name.startswith("token"):
                return Tokenizer(sizes[0])
            if sizes[0] > LONGEST_TEXT:
                raise ValueError(f"text has at most {LONGEST_TEXT:,} characters. Declare its tokens instead.")
            return Text(sizes[0])
        if name not in _DTYPES:
            nearest = difflib.get_close_matches(name, set(_DTYPES.values()), n=1, cutoff=0.5)
            suggestion = f"{name}32" if name in ("float", "int", "uint") else [*nearest, "float32"][0]
            raise ValueError(f"`{name}` is not a type with its size in bits, such as `{suggestion}`.")
        if math.prod(sizes) > _LARGEST_ARRAY:
            raise ValueError("an array has at most 1e17 elements.")
        return Array(_DTYPES[name], sizes)


def _size(token: str) -> int:
    """Parse a length or a count, such as `9e9` or `1_000`."""
    _refuse_thousands("", token)
    number = Decimal(token) if _NUMBER.fullmatch(token) else None
    if number is None or number != int(number) or not 0 < number <= _LARGEST_ARRAY:
        _refuse(token, "a whole number from 1 to 1e17, such as `256` or `9e9`,")
    return int(number)


def _refuse_thousands(before: str, token: str) -> None:
    if re.fullmatch(r"0\d\d", token):
        raise ValueError(f"a comma separates items, as in `{before},{token}`. Write thousands as `9_000`.")


def _refuse(token: str, wanted: str) -> NoReturn:
    if token in PLACEHOLDERS:
        raise ValueError(f"`{token}` is for you to fill in: {wanted} goes there.")
    raise ValueError(f"{wanted} should come {f'in place of `{token}`' if token else 'at its end'}.")
