from pathlib import Path

from support import python

FOLDER = Path(__file__).parent


def test_all_that_was_released_is_still_there():
    released = set((FOLDER / "0.1.0.txt").read_text().splitlines())
    assert len(released) > 400
    assert released - set(python(FOLDER / "surface.py").stdout.splitlines()) == set()
