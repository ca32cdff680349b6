import jax
import pytest
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import jaxplace

from support import python


@pytest.mark.parametrize("text", ["cpu", "CPU", " cpu ", "cpu:0", "Cpu : 0"])
def test_case_and_spaces_do_not_matter(text, host):
    assert jaxplace.device(text) is host


def test_accelerator_is_the_default_backend_even_inside_a_cpu_scope(accelerator, host):
    with jax.default_device("cpu"):
        assert jaxplace.device("accelerator") is accelerator is not host


def test_devices_of_each_kind_of_place(four_devices):
    cpus = jax.local_devices(backend="cpu")
    assert jaxplace.devices("cpu") == cpus
    assert jaxplace.devices("cpu:2") == jaxplace.devices(cpus[2]) == [cpus[2]]
    assert jaxplace.devices(NamedSharding(Mesh(four_devices, "x"), PartitionSpec())) == four_devices


@pytest.mark.parametrize(
    ("place", "says"),
    [
        ("gpuu", "Did you mean 'gpu'.*'cpu', 'gpu', 'cuda', 'tpu', 'accelerator'"),
        ("", "is not a place"),
        ("cpu:-1", "is not a place"),
        ("cpu:9", "no cpu:9 in this process. It has .*cpu:3"),
        ("pinned_host", "kind of memory"),
        (0, "0 is not a place"),
        (None, "None is not a place"),
    ],
)
def test_a_bad_place_says_what_exists(place, says):
    with pytest.raises(jaxplace.PlaceError, match=says):
        jaxplace.device(place)


def test_cpu_only_says_when_it_is_too_late(accelerator):
    with pytest.raises(jaxplace.PlaceError, match=r"test_places.py:\d+ is too late"):
        jaxplace.cpu_only()


def test_cpu_only_works_after_import_where_the_variable_does_not():
    program = """
import os, jax, jax.extend.backend, jaxplace
jaxplace.simulate()
{}
print(len(jax.extend.backend.backends()))
try: jaxplace.device("gpu")
except jaxplace.PlaceError as error: print(error)
"""
    assert python("-c", program.format("os.environ['JAX_PLATFORMS'] = 'cpu'")).stdout == "2\n"
    output = python("-c", program.format("jaxplace.cpu_only()")).stdout
    assert output.startswith("1\nThere is no gpu backend in this process. It has cpu:0. It is limited")


def test_a_process_with_no_cpu_backend_says_so():
    program = """
import jax, jaxplace
jaxplace.simulate()
jax.config.update("jax_platforms", "cuda")
jaxplace.device("cpu")
"""
    assert "There is no cpu backend in this process" in python("-c", program, check=False).stderr
