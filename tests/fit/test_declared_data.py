"""Declared data has its real shapes at no cost, and decides no shape unnoticed."""

import importlib.util
import operator
import pickle
import re
import shutil
import tracemalloc

import jax
import numpy as np
import pytest

from jaxplace._dry_run.data import declared
from jaxplace._dry_run.doubt import numbers
from jaxplace._model import reasons
from jaxplace._model.declarations import from_flag

from manual import blocks, follow
from support import ROOT, fit


def build(text, library=""):
    return declared.build(from_flag(f"x={text}", "/").shapes, library)


def described(array):
    return array.shape, array.dtype


OPERATIONS = [
    lambda x: x[3:9].astype(np.int32),
    lambda x: x.astype(np.float32) / 255 - 0.5,
    lambda x: x.reshape(8, -1, 64)[..., None],
    lambda x: np.stack(list(x.reshape(4, -1))),
    lambda x: np.concatenate([x, x[:5]]),
    lambda x: x[np.arange(600)[::-1]],
    lambda x: np.transpose(x).copy(),
    lambda x: np.asarray(x),
    lambda x: np.array(x, np.float16),
    lambda x: x.mean(axis=1, keepdims=True),
    lambda x: np.std(x, 0),
    lambda x: x.max(),
    lambda x: x[2, 3],
    lambda x: x != 0,
    lambda x: np.split(x, 2)[1],
    lambda x: np.where(x > 0, x, 0.5),
    lambda x: np.pad(x, ((0, 0), (2, 3))),
    lambda x: np.clip(x, 0, 1),
]


@pytest.mark.parametrize("operation", OPERATIONS)
def test_an_array_gives_numpys_shapes_takes_no_memory_and_stays_doubtful(operation):
    expected = operation(np.ones((2048, 4096), np.uint8))
    operation(build("u8[2048,4096]"))  # The first makes the pattern that all arrays share.
    tracemalloc.start()
    try:
        result = operation(build("u8[2048,4096]"))
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert described(result) == described(expected)
    assert peak < 2**21
    assert numbers.source_of(result)


def test_values_are_believable_at_any_size():
    tokens = build("u32[15e12]")
    assert len(tokens) == 15 * 10**12
    assert set(numbers.plain(tokens[-1000:]).tolist()) == {0, 1}
    assert len(pickle.dumps(tokens)) < 1000
    images = build("f32[1e6,224,224,3]")
    assert 0 < float(images.min()) < float(images.mean()) < float(images.max()) < 1
    assert float(images.std()) > 0.1
    assert np.isfinite(images).all()
    assert not np.isnan(images).any()


@pytest.mark.parametrize(
    ("shapes", "size", "is_unsure"),
    [
        ("u16[9e9]", "len(data) // 1024", False),
        ("u16[9e9]", "np.array(data[:8].tolist()).shape[0]", False),
        ("u16[9e9]", "int(data.max()) + 1", True),
        ("u16[9e9]", "len(np.unique(data))", True),
        ("u16[9e9]", "len(data[data > 0]) // 2**30", True),
        ("u16[9e9]", "data[:256][2] + 1", True),
        ("{y: i32[100]}", "int(jax.tree.map(np.asarray, data)['y'].max())", True),
        ("u16[9e9]", "int(np.array(data[:8]).max())", True),
        ("u16[9e9]", "len(np.array(data, np.int64))", False),
        ("i32[100]", "len(set(data))", True),
        ("i32[100]", "len(data[data > 0])", True),
        ("str[1000]", "len(data)", False),
        ("str[1000]", "len(sorted(set(data)))", True),
        ("str[1000]", "len(data.split())", True),
        ("tokenizer[99]", "len(np.array(data.encode('text'))) + data.vocab_size", False),
        ("tokenizer[99]", "len(data('text', truncation=True).input_ids)", False),
        ("tokenizer[99]", "len(data('text' * 4000, truncation=True, max_length=2048).input_ids)", False),
        ("tokenizer[99]", "len(data('text' * 4000, truncation=True).input_ids)", True),
        ("tokenizer[99]", "len(data('text', padding='max_length').input_ids)", True),
    ],
)
def test_values_decide_no_shape_unnoticed(rewritten, shapes, size, is_unsure):
    accelerator, _ = rewritten(f"""
        import jax
        from jaxplace._dry_run.data import declared
        from jaxplace._model.declarations import from_flag
        data = declared.build(from_flag("x={shapes}", "/").shapes)
        step(np.zeros(({size}) % 999).shape)
    """)
    assert bool(accelerator.of(reasons.ShapeFromMadeUp)) == is_unsure


def test_a_sequence_keeps_its_length_through_a_pipeline():
    rows = build("1e9 * (u8[32,32,3], i64[])")
    batches = rows.shuffle(1024).map(lambda x, y: {"x": x / 255, "y": y}).batch(768).prefetch(2)
    assert len(batches) == 1_302_084
    assert described(next(batches)["x"]) == ((768, 32, 32, 3), np.float64)
    assert batches[-1]["y"].shape == (256,)
    iterator = batches.take(3).repeat(2).as_numpy_iterator()
    next(iterator)
    assert operator.length_hint(iterator) == len(list(iterator)) == 5
    assert operator.length_hint(iter(rows.repeat()), -1) == -1


def test_each_epoch_of_a_repeated_sequence_ends_with_its_short_batch():
    batches = build("10 * f32[2]").batch(4)
    assert [len(batch) for batch in batches.repeat(2)] == [4, 4, 2] * 2
    assert [len(batch) for batch in batches.repeat().skip(1).take(6)] == [4, 2, 4] * 2


def test_grains_batch_function_decides_a_batchs_shapes():
    batches = build("10 * i32[5]", "grain").batch(4, batch_fn=lambda rows: np.pad(np.stack(rows), (0, 3)))
    assert [batch.shape for batch in batches] == [(7, 8), (7, 8), (5, 8)]


def test_a_tokeniser_counts_the_second_text_of_a_pair_and_pads_to_a_multiple():
    tokenizer = build("tokenizer[99]")
    assert len(tokenizer("a" * 40, "b" * 400).input_ids) == 110
    assert tokenizer(["a" * 40], text_pair=["b" * 400], return_tensors="np").input_ids.shape == (1, 110)
    assert len(tokenizer(["a" * 40], padding=True, pad_to_multiple_of=64).input_ids[0]) == 64
    tokenizer.model_max_length = 4096
    assert len(tokenizer("a", padding="max_length").input_ids) == 4096


def test_arrays_are_numpys_unless_they_are_declared_on_the_device():
    on_host, (on_device, number), batches = build("i32[8], device(i32[8], 65), device(2 * i32[8])")
    assert [isinstance(each, jax.Array) for each in (on_host, on_device, batches[1])] == [False, True, True]
    assert number == 65


def test_hugging_faces_usual_preparation():
    def group(columns):
        joined = {key: [token for row in rows for token in row] for key, rows in columns.items()}
        return {key: [ids[at : at + 50] for at in range(0, len(ids), 50)] for key, ids in joined.items()}

    tokenizer = build("tokenizer[50257]")
    splits = build("{train: 1e6 * {text: str[400], id: i64}, test: 100 * {text: str[4]}}", "datasets")
    assert len(splits.select_split("train[:10%]+test")) == 100_100
    rows = splits.map(lambda rows: tokenizer(rows["text"]), batched=True, remove_columns=["text", "id"])[
        "train"
    ]
    rows = rows.map(group, batched=True).train_test_split(test_size=0.1)["train"]
    assert (len(rows), rows.column_names) == (1_800_000, ["input_ids", "attention_mask"])
    assert len(rows[0]["input_ids"] + [0]) == 51  # A list, until it is given a format.
    assert next(rows.with_format("numpy").iter(8))["input_ids"].shape == (8, 50)
    padded = tokenizer(["a", "b"], padding="max_length", max_length=77, return_tensors="np")
    assert padded.input_ids.shape == (2, 77)


READERS = """
import glob, json, os, pathlib, pickle
import jax, jax.numpy as jnp, numpy as np, safetensors

def batches(): raise AssertionError
class Source:
    @staticmethod
    def open(): raise AssertionError

names = ["shards/a_000000.bin", "shards/a_000001.bin"]
assert sorted(glob.glob("shards/*.bin")) == sorted(map(str, pathlib.Path("shards").iterdir())) == names
assert os.path.isdir("shards") and not os.path.exists("shards/meta.pkl")
assert os.path.getsize("shards/a_7.bin") == 2 * 10**12
with open(names[0], "rb") as file:
    assert [len(np.fromfile(file, "i4", count)) for count in (256, -1)] == [256, 5 * 10**11 - 256]
assert np.memmap(names[1], "u2", "r", offset=1024).shape == (10**12 - 512,)
with np.load("both.npz") as archive, safetensors.safe_open("w.safetensors", "np") as weights:
    assert archive.files == ["x"] and weights.get_slice("w").get_shape() == [9, 9]
assert json.load(open("c.json")) == {"width": 1024} and len(pathlib.Path("in.txt").read_text()) == 77
assert Source.open() == 5
step = jax.jit(lambda w, x: w + x.sum())
w = jnp.zeros((1024, 1024))
for batch in batches():
    w = step(w, jax.device_put(np.stack(list(batch))))
"""
DECLARED = [
    r"shards\a_*.bin=2 * u16[1e12]",
    "both.npz={x: f32[4]}",
    "w.safetensors={w: bf16[9,9]}",
    "c.json={width: 1024}",
    "in.txt=str[77]",
    "Source.open=5",
    "train.batches=1e7 * f32[8,1e7]",
]


def flags(*declarations):
    return [part for each in declarations for part in ("--data", each)]


def test_files_and_functions_are_served(script, tmp_path):
    process, result = fit(script(READERS, "train.py"), flags=flags(*DECLARED))
    assert (result["fits"], result["run_steps"], result["findings"]) == (True, 10**7, []), process.stderr
    remarks = " ".join(remark["message"] for remark in result["assumptions"])
    assert all(each.replace("=", " is declared as ") in remarks for each in DECLARED)
    assert "check was taken to pass" not in remarks
    assert [path.name for path in tmp_path.iterdir()] == ["train.py"]


@pytest.mark.integration
def test_a_flag_that_matches_nothing_is_an_error(script):
    process, result = fit(
        script(READERS, "train.py"), flags=[*flags(*DECLARED, "a.typo=5"), "--allow-writes"]
    )
    assert process.returncode == 2
    assert "--data a.typo matched nothing" in result["reason"]


@pytest.mark.integration
@pytest.mark.parametrize(
    ("source", "message", "suggestion"),
    [
        ("np.load('a b/x.npy')", "No such file", "a b/x.npy=DTYPE[SHAPE]"),
        ("os.chdir('..'); np.fromfile('/absent/x', dtype='i2')", "/absent/x", "/absent/x=int16[N]"),
        ("for n in ('a.bin', 'b.bin'): np.memmap(n, np.uint16, 'r')", "a.bin", "*.bin=uint16[N]"),
        ("sorted(glob.glob('s/*.npy'))[0]", "IndexError", "s/*.npy=N * DTYPE[SHAPE]"),
        ("os.listdir('s'), '.npy'", "No such file", "s/*.npy=N * DTYPE[SHAPE]"),
        ("open('in.txt').read()", "in.txt", "in.txt=str[LENGTH]"),
        ("def rows(): yield open('x.csv')\nlist(rows())", "x.csv", "train.rows=N * SHAPES"),
        ("def get(): urllib.request.urlopen('http://127.0.0.1:9/')\nget()", "URLError", "train.get=SHAPES"),
        (
            "import urllib3\ndef get(): urllib3.request('GET', 'http://127.0.0.1:9/', retries=RETRIES)\n"
            "RETRIES = urllib3.Retry(20, backoff_factor=9)\nget()",
            "MaxRetryError",
            "train.get=SHAPES",
        ),
        ("import PIL_absent", "pip install PIL_absent", None),
        ("1 / 0", "ZeroDivisionError", None),
    ],
)
def test_the_report_writes_the_declaration(script, source, message, suggestion):
    _, result = fit(script(f"import glob, os, urllib.request, numpy as np\n{source}", "train.py"))
    assert message in result["reason"]
    assert result["suggested_data"] == [suggestion] * bool(suggestion)


@pytest.mark.integration
@pytest.mark.parametrize("size", ["len(set(open('in.txt').read()))", "len(open('in.txt').readline())"])
def test_the_function_is_suggested_where_a_file_will_not_do(script, size):
    program = script(
        f"import jax, jax.numpy as jnp\ndef vocabulary(): return {size}\n"
        "jax.jit(jnp.sum)(jnp.ones((vocabulary(), 2**20)))",
        "train.py",
    )
    _, result = fit(program, flags=flags("in.txt=str[9000]"))
    assert (result["fits"], result["suggested_data"]) == (None, ["train.vocabulary=SHAPES"])
    _, result = fit(program, flags=flags("train.vocabulary=65"))
    assert (result["fits"], result["peak_bytes"] // 2**22) == (True, 65)


STEPS = """step = jax.jit(lambda w, x: w + x.sum())
w = jax.numpy.ones(2**20)
for x in batches:
    w = step(w, x)
"""
LOADERS = {
    "tensorflow_datasets": """
import tensorflow as tf, tensorflow_datasets as tfds
rows, info = tfds.load("mnist", split="train[:10%]", as_supervised=True, with_info=True)
assert info.splits["test"].num_examples == 10_000
rows = rows.map(lambda image, label: tf.cast(image, tf.float32) / 255)
batches = tfds.as_numpy(rows.batch(100).prefetch(tf.data.AUTOTUNE))
""",
    "datasets": """
from datasets import load_dataset
rows = load_dataset("ylecun/mnist", split="train[:10%]").with_format("numpy")
batches = (batch["image"] / 255 for batch in rows.iter(100))
""",
}


@pytest.mark.integration
@pytest.mark.parametrize("library", LOADERS)
def test_a_librarys_data_set_is_served_by_the_flag_that_is_suggested(script, library):
    if importlib.util.find_spec(library) is None:
        pytest.skip(f"{library} is not installed")
    program = script(f"import jax{LOADERS[library]}{STEPS}")
    process, result = fit(program, flags=flags(*fit(program)[1]["suggested_data"]))
    assert (result["fits"], result["run_steps"], result["run_steps_from"]) == (True, 60, "data"), (
        process.stderr
    )


@pytest.mark.integration
def test_the_page(tmp_path):
    folder = shutil.copytree(ROOT / "examples/data", tmp_path / "data")
    assert [process.returncode for _, process in follow("docs/data.md", folder)] == [2, 0, 0, 0, 0]
    (table,) = (text for language, text, _ in blocks("docs/data.md") if language == "toml")
    (folder / "pyproject.toml").write_text(table)
    assert [fit(folder / name)[1]["run_steps"] for name in ("tokens.py", "loader.py")] == [100, 100]


def test_the_declarations_in_the_pages_tables_parse():
    shown = re.findall(r"`([^` ]+=[^`]+)`", (ROOT / "docs/data.md").read_text())
    whole = [flag for flag in shown if "..." not in flag]
    assert len([from_flag(flag, "/") for flag in whole]) > 10


NO_SHARDS = """
import glob, jax, numpy as np
step = jax.jit(lambda x: x @ x.T)
for shard in glob.glob("data/x_*.npy"):
    step(np.load(shard))
"""


@pytest.mark.integration
def test_a_listing_that_finds_nothing_gets_its_declaration(script):
    _, result = fit(script(NO_SHARDS))
    assert (result["fits"], result["suggested_data"]) == (None, ["data/x_*.npy=N * DTYPE[SHAPE]"])
