import os
import runpy
import stat
import subprocess

import pytest

import jaxplace
from jaxplace._lint import rules
from jaxplace._lint.outcomes import Match
from jaxplace._model.findings import Edit, Fix

import support

BAD = 'import jax\ndef f():\n    return jax.devices("cpu")[0]\n'
GOOD = BAD.replace("devices(", "local_devices(backend=")
HEAD = "import jax\nimport jax.numpy as jnp\n{}def f(x, shape, d):\n    "


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ('return jax.devices("cpu")[0]', 'return jax.local_devices(backend="cpu")[0]'),
        ("return jax.devices(backend='cpu')[0]", "return jax.local_devices(backend='cpu')[0]"),
        ("jax.devices()[0].memory_stats()", "jax.local_devices()[0].memory_stats()"),
        ('c = jax.devices("cpu"); return c[0]', 'c = jax.local_devices(backend="cpu"); return c[0]'),
        (
            'return "é☃", jax.devices(  # (why\n  "cpu",\n)[0]',
            'return "é☃", jax.local_devices(  # (why\n  backend="cpu",\n)[0]',
        ),
        (
            "f'{jax.devices(\"cpu\")[0].memory_stats()}'",
            "f'{jax.local_devices(backend=\"cpu\")[0].memory_stats()}'",
        ),
        (
            'return jax.sharding.SingleDeviceSharding(jax.devices("cpu")[0])',
            'return jax.sharding.SingleDeviceSharding(jax.local_devices(backend="cpu")[0])',
        ),
    ],
)
def test_safe_fixes(before, after, fixed):
    assert fixed(HEAD.format("") + before) == HEAD.format("") + after


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("jax.device_put(x, jax.devices()[0])", "jax.device_put(x, jax.local_devices()[0])"),
        ('return jax.devices("cpu")[3]', 'return jax.local_devices(backend="cpu")[3]'),
        ('Sharding(jax.devices("cpu")[0])', 'Sharding(jax.local_devices(backend="cpu")[0])'),
        ("jnp.zeros(shape, device=d)", "jaxplace.numpy.zeros(shape, device=d)"),
        ("jnp.astype(x, int, copy=False, device=d)", "jaxplace.numpy.astype(x, int, copy=False, device=d)"),
        ("jax.device_put(jnp.ones(shape, int), d)", "jaxplace.numpy.ones(shape, int, device=d)"),
        (
            "jax.device_put(jnp.ones(shape) * 2, device=d)",
            "jaxplace.create(lambda: jnp.ones(shape) * 2, to=d)",
        ),
        (
            "for _ in x: assert jax.jit(g)(d) < 1  # why",
            'for _ in x: jaxplace.check(jax.jit(g)(d) < 1, "jax.jit(g)(d) < 1")  # why',
        ),
        (
            "for _ in x: assert(jax.jit(g)(d) < 1), 'far'",
            "for _ in x: jaxplace.check((jax.jit(g)(d) < 1), 'far')",
        ),
    ],
)
def test_unsafe_fixes_wait_to_be_asked_for(before, after, fixed):
    assert fixed(HEAD.format("") + before) == HEAD.format("") + before
    imports = "import jaxplace\n" if "jaxplace" in after else ""
    assert fixed(HEAD.format("") + before, "--unsafe-fixes") == HEAD.format(imports) + after


@pytest.mark.parametrize(
    "line",
    [
        "all = jax.devices(); Mesh(all); jax.device_put(x, all[0])",
        "return jax.devices(*x)[0]",
        "return jax.devices(('cpu'))[0]",
        "jaxplace = 1; jnp.zeros(shape, device=d)",
        "with jax.default_device(d): yield",
        "for _ in x: assert jax.jit(g)(d) < 1, f'{x}'",
        "for _ in x: assert 0 < jax.jit(g)(d) < 1",
    ],
)
def test_what_has_no_right_fix_is_reported_and_left(line, fixed, findings):
    assert fixed(HEAD.format("") + line, "--unsafe-fixes") == HEAD.format("") + line
    assert [found["fix"] for found in findings("--select", "ALL")] == [None]


@pytest.mark.parametrize(
    ("before", "after"),
    [
        ("from jax import numpy as jnp  # why\n", "from jax import numpy as jnp  # why\nimport jaxplace\n"),
        ("import jax.numpy as jnp; y = 1\n", "import jax.numpy as jnp; import jaxplace; y = 1\n"),
        (
            "try:\n\timport jax.numpy as jnp\nexcept ImportError: ...\n",
            "try:\n\timport jax.numpy as jnp\n\timport jaxplace\nexcept ImportError: ...\n",
        ),
        ("import jax.numpy as jnp, jaxplace\n", "import jax.numpy as jnp, jaxplace\n"),
        (
            "if TYPE_CHECKING: import jaxplace\nimport jax.numpy as jnp\n",
            "if TYPE_CHECKING: import jaxplace\nimport jax.numpy as jnp\nimport jaxplace\n",
        ),
    ],
)
def test_an_import_is_added_once_where_it_is_needed(before, after, fixed):
    body = "def f(s, d):\n    return {0}.zeros(s, device=d), {0}.ones(s, device=d)\n"
    assert fixed(before + body.format("jnp"), "--unsafe-fixes") == after + body.format("jaxplace.numpy")


def test_an_alias_that_is_there_is_used(fixed):
    assert fixed(BAD.replace("jax\n", "jax as j\n").replace("jax.", "j.")).endswith(
        'j.local_devices(backend="cpu")[0]\n'
    )


@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(("head", "encoding"), [("", "utf-8-sig"), ("# coding: latin-1\n", "latin-1")])
def test_encoding_and_line_ends_are_kept(head, encoding, newline, fixed):
    def saved(text):
        return (head + text).replace("\n", newline).encode(encoding)

    function = "\x0c\ndef f():\n\t'é\x85'; return {}'cpu')[0]"
    before = "from jax import devices\n" + function.format("devices(")
    after = "from jax import devices\nimport jax\n" + function.format("jax.local_devices(backend=")
    assert fixed(saved(before)) == saved(after)


def test_the_mode_and_links_survive_and_nothing_is_left_behind(lint, script, tmp_path):
    target = script(BAD, "real/module.py")
    target.chmod(0o750)
    (tmp_path / "link.py").symlink_to(target)
    result = lint("--fix", "link.py")
    assert (result.status, result.out) == (0, "Fixed 1. No findings left in 1 file.\n")
    assert (tmp_path / "link.py").is_symlink()
    assert (target.read_text(), stat.S_IMODE(target.stat().st_mode)) == (GOOD, 0o750)
    assert os.listdir(target.parent) == ["module.py"]


def test_a_failed_write_loses_nothing(lint, tmp_path, monkeypatch):
    def full(descriptor):
        raise OSError(28, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    result = lint("--fix", files={"module.py": BAD})
    assert (result.status, result.err) == (
        2,
        "jaxplace: error: module.py: not fixed: No space left on device.\n",
    )
    assert "remote-device" in result.out
    assert [path.read_text() for path in tmp_path.iterdir()] == [BAD]


def test_a_fix_that_does_not_parse_is_not_written(lint, tmp_path, monkeypatch):
    broken = Fix("Break it", (Edit((1, 0), (1, 0), "("),), safe=True)
    monkeypatch.setitem(
        rules.CHECKS, "remote-device", lambda module: [Match(module.root.body[0], "", broken)]
    )
    result = lint("--fix", files={"module.py": BAD})
    assert result.status == 2
    assert "left as it is" in result.err
    assert (tmp_path / "module.py").read_text() == BAD


@pytest.mark.parametrize("end", ["\n", ""])
def test_diff_writes_nothing_and_git_applies_it(end, lint, tmp_path):
    before, after = (text.rstrip().replace("\n", "\r\n") + end for text in (BAD, GOOD))
    result = lint("--diff", "--fix", files={"module.py": before})
    assert (result.status, (tmp_path / "module.py").read_bytes()) == (1, before.encode())
    subprocess.run(["git", "apply", "-p0"], input=result.out.encode(), check=True, capture_output=True)
    assert (tmp_path / "module.py").read_bytes() == after.encode()
    assert lint("--diff").status == 0


PROGRAM = """\
from concurrent.futures import ThreadPoolExecutor
import jax
import jax.numpy as jnp
cpu = jax.devices("cpu")[0]
table = jnp.full((1024, 512), 2, jnp.int32, device=cpu)
ones = jax.device_put(jnp.ones((1024, 512)), cpu)
noise = jax.device_put(jax.random.uniform(jax.random.key(0), (1024, 512)), cpu)
same = jnp.asarray(table, copy=False, device=cpu)
with jax.default_device(cpu), ThreadPoolExecutor() as pool:
    pooled = list(pool.map(jnp.abs, [-1, 2]))
step, x = jax.jit(lambda x: x / 2), 1.0
for _ in range(10):
    x = step(x)
    assert x < 1
print(x, [(array[5, :2], array.dtype, array.devices() == {cpu}) for array in (table, ones, noise, same)])
print(pooled)
"""


def test_a_fixed_program_prints_the_same_and_keeps_its_scope(fixed, findings, script, capsys):
    before = runpy.run_path(str(script(PROGRAM, "module.py"))), capsys.readouterr().out
    assert len(findings()) == 7
    fixed(PROGRAM, "--unsafe-fixes")
    assert findings() == []
    after = runpy.run_path("module.py"), capsys.readouterr().out
    jaxplace.flush()
    assert after[1] == before[1] != ""
    assert [support.side(names["pooled"][0]) for names, _ in (before, after)] == ["accelerator", "host"]


@pytest.mark.parametrize(
    ("setting", "value"),
    [
        ("os.environ['JAX_PLATFORMS'] = 'cpu'", "'cpu'"),
        ("os.environ.setdefault('JAX_PLATFORMS', 'cpu')", 'os.environ["JAX_PLATFORMS"]'),
    ],
)
def test_a_late_variable_stays_for_children_and_reaches_jax(setting, value, fixed):
    before = f"import os, jax\n{setting}  # why\n"
    assert fixed(before) == before
    assert fixed(before, "--unsafe-fixes") == f'{before}jax.config.update("jax_platforms", {value})\n'
