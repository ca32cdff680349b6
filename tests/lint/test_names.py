import functools
import inspect
import keyword
import sys

import jax
import jax.experimental.pjit
import pytest
from hypothesis import HealthCheck, given, settings
from hypothesis import strategies as st

from jaxplace._lint import api

PROGRAMS = [
    "import jax as j\nj.devices()[0]  #!",
    "import jax.numpy\njax.devices()[0]  #!",
    "from jax import devices as listed\nlisted()[0]  #!",
    "from jax import *\ndevices()[0]  #!",
    "import jax\nlisted = jax.devices\nagain, other = listed, 1\nagain()[0]  #!",
    "def f():\n    return jax.devices()[0]  #!\nimport jax",
    "try:\n    import jax\nexcept ImportError:\n    jax = None\njax.devices()[0]  #!",
    "def load():\n    global jax\n    import jax\ndef f():\n    return jax.devices()[0]  #!",
    "import jax\nclass A:\n    jax = 1\n    def f(self):\n        return jax.devices()[0]  #!",
    "import jax\ndef f(jax=jax.devices()[0]):  #!\n    return jax.devices()[0]",
    "import jax\n[jax.devices()[0] for jax in others]\njax.devices()[0]  #!",
    "import jax\njax.devices()[0]  #!\njax = other\njax.devices()[0]",
    "import jax\ndef f():\n    d = jax.devices()\n    e = d\n    return e[0]  #!",
    "import jax\ndef f():\n    if (d := jax.devices()):\n        return d[0]  #!",
    "import jax\ndef f():\n    d = jax.devices()\n    d = jax.local_devices()\n    return d[0]",
    "import jax\ndef f(a):\n    d = a\n    if a:\n        d = jax.devices()\n    else:\n        put(d[0])",
    "jax.devices()[0]",
    "import other as jax\njax.devices()[0]",
    "from . import jax\njax.devices()[0]",
    "import jax\nself.jax.devices()[0], 'jax.devices()[0]'  # jax.devices()[0]",
    "try:\n    import jax as xp\nexcept ImportError:\n    import other as xp\nxp.devices()[0]",
    "import jax\ndef f():\n    jax.devices()[0]\n    jax = 1",
    "import jax\ndef f():\n    jax = 1\n    return lambda: jax.devices()[0]",
    "import jax\nwith open(p) as jax:\n    jax.devices()[0]",
    "import jax\nfor jax in others:\n    jax.devices()[0]",
    "import jax\nwhile more:\n    jax.devices()[0]\n    jax = other",
    "import jax\ntry: ...\nexcept Error as jax:\n    jax.devices()[0]",
    "import jax\nmatch x:\n    case [jax]:\n        jax.devices()[0]",
    "import jax\na = b\nb = a\ndef f():\n    return a.devices()[0]",
]


@pytest.mark.parametrize("source", PROGRAMS)
def test_names_mean_what_python_takes_them_to(source, check_marks):
    check_marks("remote-device", source, imports="")


def test_a_shadowed_builtin_reads_nothing(check_marks):
    check_marks("sync-in-loop", "from rich import inspect as float\nfor x in xs:\n    float(jnp.sum(x))")


def test_the_functions_said_to_exist_do():
    for name in api.DEVICE_QUERIES | api.TRACERS:
        if name.startswith("jax"):
            assert callable(functools.reduce(getattr, name.split(".")[1:], sys.modules[name.split(".")[0]]))


def test_what_is_said_to_return_an_array_is_not_annotated_otherwise():
    plain = {"bool", "int", "str", "None", "DType", "np.dtype", "Callable", "tuple[int, ...]"}
    wrong = [
        name
        for module in (jax.numpy, jax.random, jax.nn, jax.lax)
        for attribute, value in vars(module).items()
        if inspect.isfunction(value) and api.returns_array(name := f"{module.__name__}.{attribute}")
        if inspect.signature(value).return_annotation in plain
    ]
    assert wrong == []


# `{name}` is something of JAX's, and `~` is a place inside brackets where white space is free.
TEMPLATE = """\
TABLE = {ones}(~3~)
def place(x, shape, cpu):
>first = {devices}(~"cpu"~)[~0~]
>{zeros}(~shape,~device=cpu~)
>{zeros}(~(2,~2),~device=cpu~)
>{asarray}(~x,~copy=False,~device=cpu~)
>with {default_device}(~cpu~):
>>yield len(~{devices}()~), first
def train(x):
>os.environ[~"JAX_PLATFORMS"~] = "tpu"
>step = {jit}(~update~)
>for index in range(~100~):
>>x = step(~x~)
>>assert (~x < 1~)
>>if index % 10 == 0:
>>>print(~x~)
"""
EXPECTED = [
    *("import-time-array", "remote-device", "staged-allocation", "unchecked-copy"),
    *("scope-lost", "late-platform-setting", "sync-in-loop"),
]
UNFIXABLE = ["import-time-array", "scope-lost", "late-platform-setting"]
MODULES = dict.fromkeys(["devices", "default_device", "jit"], "jax")
MODULES |= dict.fromkeys(["ones", "zeros", "asarray"], "jax.numpy")
SPELLINGS = [
    ("import {module}", "{module}.{name}"),
    ("import {module} as {alias}", "{alias}.{name}"),
    ("from {module} import {name}", "{name}"),
    ("from {module} import {name} as {alias}", "{alias}"),
    ("import {module}; {alias} = {module}.{name}", "{alias}"),
    ("import {module} as {alias}_\n{alias} = {alias}_", "({alias} . {name})"),
]
ALIASES = st.text("abé", min_size=4, max_size=5).filter(lambda name: not keyword.iskeyword(name))


@st.composite
def spelled_programs(draw):
    aliases = draw(st.lists(ALIASES, min_size=len(MODULES), max_size=len(MODULES), unique=True))
    imports, names = ["import os"], {}
    for (name, module), alias in zip(MODULES.items(), aliases, strict=True):
        statement, names[name] = (
            part.format(module=module, name=name, alias=alias) for part in draw(st.sampled_from(SPELLINGS))
        )
        imports.append(statement)
    first, *rest = (
        TEMPLATE.format(**names).replace(">", draw(st.sampled_from(["\t", " ", "    "]))).split("~")
    )
    gaps = st.sampled_from(["", " ", "\n", "  # café (\n\t", " \\\n"])
    text = "\n".join([*imports, first + "".join(draw(gaps) + piece for piece in rest)])
    text = text.replace('"', draw(st.sampled_from(['"', "'", '"""'])))
    encoding = draw(st.sampled_from(["utf-8", "utf-8-sig", "latin-1"]))
    text = ("# café, coding: latin-1\n" if encoding == "latin-1" else "") + text
    return text.replace("\n", draw(st.sampled_from(["\n", "\r\n", "\r"]))).encode(encoding)


@settings(max_examples=50, suppress_health_check=[HealthCheck.function_scoped_fixture])
@given(spelled_programs())
def test_formatting_and_aliases_change_no_finding(findings, fixed, program):
    assert [found["rule"] for found in findings(files={"module.py": program})] == EXPECTED
    fixed(program, "--unsafe-fixes")
    assert [found["rule"] for found in findings()] == UNFIXABLE
