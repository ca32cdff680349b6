"""`--vary`, alone and with the other searches."""

import json

import pytest
from search.models import Machine, crash, training

from jaxplace._report import verdicts

from support import command, fit


def decoder(job):
    """A step takes a fixed second, and a time that grows with the square of the context."""
    batch, context = (int(word.partition("=")[2]) for word in job.candidate.command[2:])
    if not batch:
        return crash()
    seconds = 1 + batch * context * (1 + context / 100) / 1000
    return training(batch * context / 128, seconds, (batch, context), "int32")


def vary(hardware="h100", cores=1, **varied):
    machine = Machine(decoder, cores)
    machine.answer(hardware, "train.py", "--batch={batch}", "--context={context}", varied=varied)
    return machine, json.loads(verdicts.as_json([row.verdict for row in machine.rows]))["results"]


def test_every_combination_gets_a_row_and_the_cheapest_tokens_win():
    machine, results = vary("h100,l4", cores=2, batch=["8", "32"], context=["50", "200"])
    assert [(*r["variant"].values(), r["hardware"], r["fits"]) for r in results] == [
        (batch, context, hardware, (batch, context, hardware) != ("32", "200", "l4x1"))
        for batch in ("8", "32")
        for context in ("50", "200")
        for hardware in ("h100x1", "l4x1")
    ]
    fitting = [result for result in results if result["fits"]]
    for result in fitting:
        assert (result["work_amount"], result["work_unit"]) == (1000 * 8 * 50, "token")
        assert result["work_seconds"] == pytest.approx(result["work_amount"] / result["tokens_per_second"])
    (best,) = (result for result in results if result["best"])
    assert (best["variant"], best["hardware"]) == ({"batch": "32", "context": "50"}, "l4x1")
    assert (machine.status, len(machine.waves)) == (0, 4)
    assert "fits l4x1 with batch=32 context=50" in machine.report
    assert [row.split()[:3] for row in machine.report.splitlines() if "cheapest" in row] == [
        ["l4x1", "32", "50"]
    ]


@pytest.mark.parametrize(("batches", "status"), [("0 8 800", 0), ("800 900", 1), ("0 800", 2)])
def test_one_row_that_fits_is_enough(batches, status):
    machine, results = vary(batch=batches.split(), context=["50"])
    assert machine.status == status
    assert sum(result["best"] for result in results) == (status == 0)


def test_a_value_is_put_in_as_it_is():
    machine = Machine(lambda job: training(1))
    machine.answer("l4", "train.py", "{a}{b}", "{c}", "{}", varied={"a": ["{b}\\1"], "b": ["2"]})
    assert machine.jobs[0].candidate.command[2:] == ["{b}\\12", "{c}", "{}"]


def test_the_largest_batch_of_each_context_on_the_cheapest_hardware():
    machine = Machine(decoder)
    arguments = "train.py", "--batch={}", "--context={context}"
    fields = {"varied": {"context": ["100", "400"]}, "numbers": range(4, 257, 4), "is_cheapest": True}
    results = machine.answer("l4,h100", *arguments, **fields)
    for verdict in results:
        each = int(verdict.variant["context"]) / 128 * 2**30
        assert verdict.search.largest == verdict.limit_bytes // each // 4 * 4
    assert len(results) == 4
    assert (results[0].is_best, results[0].hardware.name, results[0].variant) == (
        True,
        "l4x1",
        {"context": "100"},
    )


SERVING = """
import sys, jax, jax.numpy as jnp
print("started with", sys.argv[1])
weights = jnp.ones((2**15, 2**15), jnp.bfloat16)
decode = jax.jit(lambda weights, tokens: (weights[tokens[:, 0]] @ weights).argmax(1, keepdims=True))
for step in range(50):
    decode(weights, jnp.full(eval(sys.argv[1]), step))
"""


@pytest.mark.integration
def test_latency_against_throughput_from_the_command_line(script, tmp_path):
    flags = ["--vary", "shape = (1,1), (16,1),(64,1)", "--output", tmp_path / "out"]
    process, _ = fit(script(SERVING), "{shape}", flags=flags, hardware="l4")
    results = json.loads(process.stdout)["results"]
    assert [result["variant"]["shape"] for result in results] == ["(1,1)", "(16,1)", "(64,1)"]
    assert [result["best"] for result in results] == [False, False, True]
    assert results[2]["tokens_per_second"] == pytest.approx(64 / results[2]["step_seconds"])
    assert all(process.stderr.count(f"started with ({rows},1)") == 1 for rows in (1, 16, 64))
    assert "fits l4x1" in command("report", tmp_path / "out").stdout
