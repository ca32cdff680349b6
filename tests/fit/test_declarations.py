"""Declarations as people type them mean the same, or get a message that names the cause."""

import contextlib

import pytest
from hypothesis import given
from hypothesis import strategies as st

from jaxplace import _config
from jaxplace._model import declarations
from jaxplace._model.declarations import Array, Like, Repeated, Text, Tokenizer, from_flag

BATCHES = Repeated(5000, {"image": Array("float32", (256, 3)), "label": Array("int32", ())})


@pytest.mark.parametrize(
    "flag",
    [
        "a.f=5000 * {image: float32[256,3], label: int32[]}",
        "a.f=5e3*{image:f32[256,3],label:i32[]}",
        " a.f = 5_000 x { 'image' : F32 [ 256 , 3 ] , \"label\" : s32 , }\r\n",
        "\ufeff'a.f=5.0E+3 * {image=jnp.float32(256, 3), label=np.int32[]}'",
        'a.py:f="5000x {image: FP32[256,3,],\n\tlabel: Int32[]}"',
        "a:f()=(5000 * {image: float32[256,3], label: int32[]})",
    ],
)
def test_spellings_mean_the_same(flag):
    declaration = from_flag(flag, "/project")
    assert (declaration.function, declaration.shapes) == ("a.f", BATCHES)


@pytest.mark.parametrize(
    ("text", "shapes"),
    [
        ("bf16[9e9], 50257", (Array("bfloat16", (9_000_000_000,)), 50257)),
        ("{model.layers.0/w: u8[1]}", {"model.layers.0/w": Array("uint8", (1,))}),
        ("inf * [str[9], None, 'a', 0.5]", Repeated(None, [Text(9), None, "a", 0.5])),
        ("(tokenizer[8], like(target), bool[2])", (Tokenizer(8), Like("target"), Array("bool", (2,)))),
    ],
)
def test_each_kind_of_value(text, shapes):
    assert from_flag(f"x={text}", "/").shapes == shapes


@pytest.mark.parametrize(
    ("name", "path"),
    [
        (r".\data\train.bin", "/project/data/train.bin"),
        (r"C:\data\train.bin", "/mnt/c/data/train.bin"),
        ("my data/split=train/../a.npy", "/project/my data/a.npy"),
    ],
)
def test_paths(name, path):
    declaration = from_flag(f"{name}=u16[1]", "/project")
    assert (declarations.absolute(declaration.name, declaration.folder), declaration.function) == (path, None)


@pytest.mark.parametrize(
    ("flag", "cause"),
    [
        ("train.bin", "no `=`"),
        ("=f32[1]", "no name"),
        ("a=", "at its end"),
        ("a=float[8]", "`float32`"),
        ("a=flaot16[8]", "`float16`"),
        ("a=f4[8]", "size in bits"),
        ("a=u16[9,000,000]", "Write thousands"),
        ("a=5,004 * f32[1]", "Write thousands"),
        ("a=u16[9B]", "in place of `9B`"),
        ("a=u16[1.5]", "whole number"),
        ("a=u16[-1]", "whole number"),
        ("a=u16[N]", "`N` is for you to fill in"),
        ("a=SHAPES", "`SHAPES` is for you to fill in"),
        ("a=f32[8", "`]` should come at its end"),
        ("a={x f32[8]}", "`:` should come"),
        ("a=f32[8] * 100", "a count comes first"),
        ("a=f32[1e12,1e12]", "at most 1e17"),
        ("a=str[1e9]", "at most 100,000,000"),
        ("a=" + "(" * 5000, "nested"),
        ("gs://bucket/a=f32[1]", "URL"),
        ("data\train.bin=f32[1]", "Windows path"),
    ],
)
def test_a_mistake_is_named_and_the_right_form_shown(flag, cause):
    with pytest.raises(_config.ConfigError) as raised:
        _config.data([flag])
    assert cause in str(raised.value)
    assert "--data 'data/train.bin=uint16[9e9]'" in str(raised.value)


@given(st.lists(st.sampled_from([*"{}[](),:*='x- ", "f32", "9e9", "1_", "0", "like", "str", "inf", "1."])))
def test_nothing_else_is_raised(tokens):
    with contextlib.suppress(_config.ConfigError):
        assert _config.data(["a=" + "".join(tokens)])[0].name


def test_the_table_serves_folders_below_it_and_yields_to_flags(tmp_path, monkeypatch):
    table = '[tool.jaxplace.data]\r\n"a/b.bin" = "u8[1]"\r\nloader.split = "u8[2]"\r\n'
    (tmp_path / "pyproject.toml").write_text(table, encoding="utf-8-sig")
    (tmp_path / "below").mkdir()
    monkeypatch.chdir(tmp_path / "below")
    assert set(_config.data(["loader.split=u8[3]"])) == {
        ("a/b.bin", "u8[1]", str(tmp_path), False),
        ("loader.split", "u8[3]", str(tmp_path / "below"), True),
    }
    (tmp_path / "pyproject.toml").write_text('[tool.jaxplace.data]\na = "u8[x]"')
    with pytest.raises(_config.ConfigError, match=r"pyproject\.toml: data\.'a'.*in place of `x`"):
        _config.data()
