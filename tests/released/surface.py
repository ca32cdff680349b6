"""Prints jaxplace's public names, signatures, flags and JSON keys, one on each line.

Each `.txt` file here is its output for a release. Every line there must still be printed.
"""

import argparse
import contextlib
import importlib
import inspect
import io
import json
import tempfile
from pathlib import Path

import jax.numpy as jnp

import jaxplace
from jaxplace import _cli, _pytest_plugin


def signature(name, function):
    yield name
    with contextlib.suppress(TypeError, ValueError):
        for position, parameter in enumerate(inspect.signature(function).parameters.values()):
            keyword = parameter.kind in (parameter.KEYWORD_ONLY, parameter.VAR_KEYWORD)
            default = "" if parameter.default is parameter.empty else f" = {parameter.default!r}"
            yield f"{name}({'' if keyword else position}) {parameter.kind.name} {parameter.name}{default}"


def members(name, value):
    for member in dir(value):
        if not member.startswith("_") and not hasattr(Exception, member):
            found = getattr(type(value), member, None)
            yield from (
                signature(f"{name}.{member}", found) if inspect.isfunction(found) else [f"{name}.{member}"]
            )


def keys(name, value):
    if isinstance(value, list):
        for item in value:
            yield from keys(f"{name}[]", item)
    for key, item in value.items() if isinstance(value, dict) else ():
        yield f"{name}.{key}"
        yield from keys(f"{name}.{key}", item)


def printed(*arguments):
    with tempfile.TemporaryFile("w+") as output, contextlib.redirect_stdout(output):
        _cli.main(arguments)
        output.seek(0)
        return json.load(output)


def python_names():
    for name in jaxplace.__all__:
        value = getattr(jaxplace, name)
        if isinstance(value, type) and issubclass(value, Exception):
            yield from (f"{name} is a {base.__name__}" for base in value.__mro__)
        elif callable(value) and name not in ("Pipeline", "Plan", "Trace"):  # Those are only returned.
            yield from signature(name, value)
    for module in (jaxplace.asserts, jaxplace.numpy, jaxplace.numpy.fft):
        for name, value in vars(module).items():
            is_ours = getattr(value, "__module__", "").startswith("jaxplace") and callable(value)
            if is_ours and name in getattr(jaxplace.asserts, "__all__", ()) + dir(jnp) + dir(jnp.fft):
                yield from signature(f"{module.__name__}.{name}", value)
    with jaxplace.watch() as trace:
        for _ in range(20):
            float(jnp.ones(()) + 1)
    plan = jaxplace.plan(jnp.ones(1), "cpu")
    with jaxplace.pipeline([1]) as pipeline, jaxplace.repair() as repair:
        objects = {"Pipeline": pipeline, "iterator": iter(pipeline), "Repair": repair, "Trace": trace}
        objects |= {"Finding": trace.findings[0], "Totals": trace.totals, "Plan": plan, "Move": plan.moves[0]}
        for name, value in (objects | {"jit": jaxplace.jit(abs), "on": jaxplace.on("cpu")}).items():
            yield from (line for line in members(name, value) if ".over" not in line)


def flags():
    for name in _cli._COMMANDS:
        parser = argparse.ArgumentParser()
        importlib.import_module(f"jaxplace._cli.{name}").configure(parser)
        for action in parser._actions:
            for option in action.option_strings:
                yield f"jaxplace {name} {option}"
                yield from (f"jaxplace {name} {option} {choice}" for choice in action.choices or ())
    options = []

    class Parser:
        def getgroup(self, name):
            return self

        def addoption(self, name, *args, **kwargs):
            options.append(f"pytest {name}")

        addini = addoption

    _pytest_plugin.pytest_addoption(Parser())
    yield from options


def json_keys():
    yield from keys(
        "report", printed("report", str(Path(__file__).parents[1] / "traces/version-1"), "--format", "json")
    )
    with tempfile.TemporaryDirectory() as folder, contextlib.redirect_stderr(io.StringIO()):
        Path(folder, "a.py").write_text("import jax\ndef f(x): jax.device_put(x, jax.devices('cpu')[0])")
        Path(folder, "b.py").write_text("1 +")
        yield from keys("lint", printed("lint", folder, "--format", "json"))


if __name__ == "__main__":
    jaxplace.simulate()
    print(*sorted({*python_names(), *flags(), *json_keys()}), sep="\n")
