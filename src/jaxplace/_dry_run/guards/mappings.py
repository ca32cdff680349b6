"""Maps files into memory so that reading costs nothing, and writing changes no file."""

import mmap
import sys

# Linux otherwise refuses a writable mapping that is larger than its memory. Python 3.13 names the flag.
_LINUX_NO_RESERVE = 0x4000 if sys.platform == "linux" else 0
_NO_RESERVE = getattr(mmap, "MAP_NORESERVE", _LINUX_NO_RESERVE)


def copy_on_write(descriptor: int) -> mmap.mmap:
    """Map a whole file. Only the pages that are written take memory."""
    return mmap.mmap(descriptor, 0, flags=mmap.MAP_PRIVATE | _NO_RESERVE)
