"""PyTorch and Hugging Face, where they are installed. test_executors.py tests where their work runs."""

import multiprocessing

import jax.numpy as jnp
import numpy as np
import pytest

import jaxplace

import probes

forks = pytest.mark.filterwarnings("ignore:os.fork:RuntimeWarning", "ignore:.*use of fork:DeprecationWarning")


@pytest.fixture
def torch():
    return pytest.importorskip("torch")


def test_tensors_are_not_copied_on_the_host(torch, accelerator):
    tensors = [torch.arange(64.0), torch.ones(4, dtype=torch.bfloat16), torch.ones(2, requires_grad=True)]
    loader = torch.utils.data.DataLoader([tensors], batch_size=None, collate_fn=lambda same: same)
    (arrays,) = jaxplace.pipeline(loader, to=None)
    assert [array.ctypes.data for array in arrays] == [tensor.data_ptr() for tensor in tensors]
    (arrays,) = jaxplace.pipeline(loader, to="cpu")
    assert arrays[0].unsafe_buffer_pointer() == tensors[0].data_ptr()
    (arrays,) = jaxplace.pipeline(loader)
    assert (arrays[1].device, arrays[1].dtype, arrays[1].tolist()) == (accelerator, jnp.bfloat16, [1] * 4)


def test_a_dataset_may_refill_its_tensor(torch):
    class Refilling(torch.utils.data.IterableDataset):
        def __iter__(self):
            tensor = torch.zeros(64)
            return (tensor.fill_(value) for value in range(6))

    batches = list(jaxplace.pipeline(torch.utils.data.DataLoader(Refilling(), batch_size=None)))
    assert [int(batch[0]) for batch in batches] == list(range(6))


@forks
@pytest.mark.parametrize("persistent", [False, True])
def test_forked_workers_that_use_no_jax_work_as_they_do(torch, persistent):
    def epochs(wrap):
        torch.manual_seed(0)
        options = {"num_workers": 2, "multiprocessing_context": "fork", "persistent_workers": persistent}
        loader = wrap(torch.utils.data.DataLoader(np.arange(12), 3, shuffle=True, **options))
        return loader, [[batch.tolist() for batch in loader] for _ in range(2)]

    expected = epochs(lambda loader: loader)[1]
    others = set(multiprocessing.active_children())
    batches, seen = epochs(jaxplace.pipeline)
    assert (seen, len(batches)) == (expected, 4)
    for _ in batches:
        break
    assert len(set(multiprocessing.active_children()) - others) == (2 if persistent else 0)
    batches.close()
    assert set(multiprocessing.active_children()) <= others


@forks
def test_forked_workers_that_use_jax_are_refused_with_the_remedy(torch):
    loader = torch.utils.data.DataLoader(
        probes.Probes(), num_workers=1, multiprocessing_context="fork", timeout=60
    )
    with pytest.raises(jaxplace.PlaceError, match="multiprocessing_context='spawn'"):
        list(jaxplace.pipeline(loader))


@pytest.mark.parametrize("layout", ["numpy", "jax"])
def test_a_hugging_face_stream_resumes_exactly(layout, accelerator):
    datasets = pytest.importorskip("datasets")

    def rows():
        table = datasets.Dataset.from_dict({"x": range(12), "text": list("abcdefghijkl")})
        return table.to_iterable_dataset(num_shards=2).with_format(layout)

    iterator = iter(jaxplace.pipeline(rows(), prefetch=4))
    first = [next(iterator) for _ in range(3)]
    assert (first[2]["x"].device, first[2]["text"]) == (accelerator, "c")
    resumed = iter(jaxplace.pipeline(rows()))
    resumed.set_state(iterator.get_state())
    assert [int(row["x"]) for row in resumed] == list(range(3, 12))


def test_a_tensor_that_comes_by_dlpack_is_held_to_the_same_rules(torch):
    from jaxplace._pipeline.tensors import _by_dlpack  # Only a GPU's tensors take this way by themselves.

    grid = torch.arange(12).reshape(3, 4)
    for sliced in (grid[:, ::2], grid[1:], grid.T):
        assert _by_dlpack(sliced, "batch").tolist() == sliced.tolist()
    with pytest.raises(ValueError, match=r"batch\[0\] holds 1099511627776"):
        _by_dlpack(torch.tensor([2**40]), "batch[0]")


def test_a_tensor_that_no_array_can_hold_is_named(torch):
    for tensor in (torch.ones(2, device="meta"), torch.ones(2).to_sparse()):
        with pytest.raises(jaxplace.PlaceError, match=r"batch\['x'\] is a meta, nested or sparse"):
            list(jaxplace.pipeline([{"x": tensor}]))
