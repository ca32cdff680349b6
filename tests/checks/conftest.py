import pytest

import jaxplace
from jaxplace._checks import flush_all_threads


@pytest.fixture(autouse=True)
def no_failure_left_behind(transfer_guard):
    yield
    jaxplace.enable_checks(True)
    flush_all_threads()


@pytest.fixture(scope="session")
def failure():
    """Calls a function and flushes. Returns the text of the `CheckError`, or None."""

    def run(function, *args, **kwargs):
        try:
            function(*args, **kwargs)
            jaxplace.flush()
        except jaxplace.CheckError as error:
            return str(error)
        return None

    return run
