"""Made-up text, and a stand-in for the tokenisers of tiktoken, Hugging Face and SentencePiece."""

from collections.abc import Sequence
from itertools import zip_longest
from typing import Any

import numpy as np

from jaxplace._dry_run.doubt import numbers, uses
from jaxplace._model.sites import Site

CHARACTERS_A_TOKEN = 4  # OpenAI's rule of thumb for English.
_SENTENCE = "The quick brown fox jumps over the lazy dog.\n"
_SETTERS = ("enable_", "no_", "add_", "save", "push_to_hub")


class Text(str):
    """A doubtful string. Its length is real, but how many words or distinct characters it has is not."""

    source: Site

    @property
    def plain(self) -> str:
        return str.__str__(self)

    def split(self, *args: Any, **kwargs: Any) -> list[str]:
        uses.size(self.source)
        return super().split(*args, **kwargs)


def make(length: int, source: Site) -> Text:
    numbers.KINDS.add(Text)
    text = Text((_SENTENCE * (length // len(_SENTENCE) + 1))[:length])
    text.source = source
    return text


class _Tokens(list[int]):
    """A list of tokens, which also passes for an `Encoding` of the `tokenizers` library."""

    @property
    def ids(self) -> list[int]:
        return list(self)


class _Batch(dict[str, object]):
    def __getattr__(self, name: str) -> object:
        if name not in self:
            raise AttributeError(name)
        return self[name]


class _Size(int):
    """SentencePiece's `vocab_size` is a method, and Hugging Face's is not."""

    def __call__(self) -> int:
        return int(self)


class Tokenizer:
    """Gives a token for every few characters, and pads and truncates as it is asked to."""

    model_max_length = 1024  # GPT-2's. It is a guess, unless the program sets it.
    eos_token = bos_token = pad_token = unk_token = "<|endoftext|>"

    def __init__(self, vocabulary: int, source: Site) -> None:
        self.vocab_size = self.get_vocab_size = self.get_piece_size = _Size(vocabulary)
        self.n_vocab = vocabulary
        self.eot_token = self.max_token_value = vocabulary - 1
        self._source = source
        self._token = numbers.doubt(1, source)

    def __len__(self) -> int:
        return self.n_vocab

    def __getattr__(self, name: str) -> object:
        if name.endswith("_token_id"):
            return self.eot_token
        if name.endswith(("_id", "_ids")):  # As `eos_id()` and `token_to_id("<pad>")`.
            return lambda *args: self.eot_token
        if name.startswith(_SETTERS):
            return lambda *args, **kwargs: 0
        raise AttributeError(f"A declared tokeniser has no `{name}`.")

    def encode(self, text: str, text_pair: object = None, *args: object, **options: Any) -> _Tokens:
        characters = len(text) + (len(text_pair) if isinstance(text_pair, str) else 0)
        natural = length = -(-characters // CHARACTERS_A_TOKEN)
        limit = options.get("max_length") or self.model_max_length
        if options.get("truncation", "max_length" in options):
            length = min(length, limit)
        if options.get("padding") == "max_length":
            length = max(length, limit)
        if length != natural and not (options.get("max_length") or "model_max_length" in vars(self)):
            uses.size(self._source)
        if options.get("padding"):
            length += -length % (options.get("pad_to_multiple_of") or 1)
        return _Tokens([self._token] * length)

    def encode_batch(self, texts: Sequence[str], *args: object, **options: Any) -> list[_Tokens]:
        return [self.encode(text, **options) for text in texts]

    def __call__(self, text: Any, text_pair: Any = None, *args: object, **options: Any) -> _Batch:
        """Tokenise a text or a list of texts, as Hugging Face does. `text_pair` is a second text for each."""
        pairs = [(text, text_pair)] if isinstance(text, str) else zip_longest(text, text_pair or ())
        rows = [self.encode(*pair, **options) for pair in pairs]
        if options.get("padding"):
            rows = [max(rows, key=len)] * len(rows)
        tokens: object = rows[0].ids if isinstance(text, str) else [row.ids for row in rows]
        if options.get("return_tensors"):
            tokens = numbers.doubt(np.ones((len(rows), len(rows[0])), np.int64), self._source)
        return _Batch(input_ids=tokens, attention_mask=tokens)

    def decode(self, tokens: Sequence[int], *args: object, **options: object) -> str:
        return make(len(tokens) * CHARACTERS_A_TOKEN, self._source)

    def batch_decode(self, rows: Sequence[Sequence[int]], *args: object, **options: object) -> list[str]:
        return [self.decode(row) for row in rows]

    encode_ordinary = encode
    encode_ordinary_batch = encode_batch
    decode_batch = batch_decode
