"""Encodes fields of XLA's protocol buffers, for which jaxlib has no classes."""

_VARINT = 0
_LENGTH_DELIMITED = 2


def field(number: int, value: int | bytes) -> bytes:
    """Encode one field: a number, or else a string or a message. Appended to a message, it is merged in."""
    if isinstance(value, int):
        return _varint(number << 3 | _VARINT) + _varint(value)
    return _varint(number << 3 | _LENGTH_DELIMITED) + _varint(len(value)) + value


def _varint(number: int) -> bytes:
    """Encode a number seven bits at a time, lowest first. The top bit of a byte says that more follow."""
    if number < 128:
        return bytes([number])
    return bytes([number & 127 | 128]) + _varint(number >> 7)
