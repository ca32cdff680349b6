from pathlib import Path

from support import python

FOLDER = Path(__file__).parent


def test_all_that_was_released_is_still_there():
    released = {line for file in FOLDER.glob("*.txt") for line in file.read_text().splitlines()}
    assert len(released) > 400
    assert released - set(python(FOLDER / "surface.py").stdout.splitlines()) == set()
