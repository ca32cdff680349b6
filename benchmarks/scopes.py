"""What a scope costs, and what the patches cost outside one."""

import inspect
import threading
from concurrent.futures import ThreadPoolExecutor

import jax

import jaxplace

from measure import Row, interleaved, show, use_accelerator


def compare(what, ours, theirs, repeats, at_most, rounds=41):
    times = interleaved({"ours": ours, "theirs": theirs}, rounds)
    detail = f"{times['ours'] / repeats * 1e6:.2f} µs against {times['theirs'] / repeats * 1e6:.2f} µs"
    return Row(what, times["ours"] / times["theirs"], detail, at_most=at_most)


def entering(scope):
    def run():
        for _ in range(5000):
            with scope("cpu"):
                pass

    return run


def starting(start):
    def run():
        for _ in range(100):
            thread = threading.Thread(target=int)
            start(thread)
            thread.join()

    return run


def submitting(submit, pool):
    def run():
        for future in [submit(pool, abs, -1) for _ in range(1000)]:
            future.result()

    return run


def rows():
    use_accelerator()
    jax.devices()
    yield compare(
        "Entering `on` / `jax.default_device`", entering(jaxplace.on), entering(jax.default_device), 5000, 2
    )
    start, submit = threading.Thread.start, ThreadPoolExecutor.submit
    assert inspect.unwrap(start) is not start, "the patches are in"
    patched, bare = starting(start), starting(inspect.unwrap(start))
    yield compare("Starting a thread outside any scope, patched / bare", patched, bare, 100, 1.05, 201)
    with ThreadPoolExecutor(1) as pool:
        patched, bare = submitting(submit, pool), submitting(inspect.unwrap(submit), pool)
        yield compare("A pool task outside any scope, patched / bare", patched, bare, 1000, 1.05, 201)


if __name__ == "__main__":
    show(rows())
