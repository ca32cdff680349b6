"""Advice for Keras and NumPyro, followed with the libraries themselves."""

import json

import pytest

from support import run_and_report

pytestmark = pytest.mark.integration

KERAS = """
    import contextlib, json, multiprocessing, os
    os.environ["KERAS_BACKEND"] = "jax"
    import grain, jax, jaxplace, keras, numpy as np
    from jax._src import xla_bridge

    def batch(index):
        x = keras.ops.tanh(np.full((8, 4), index / 8, np.float32))
        on_accelerator = x.device.client is not jax.local_devices(backend="cpu")[0].client
        if multiprocessing.parent_process():
            on_accelerator = set(xla_bridge._backends) != {"cpu"}
        with open("places", "a") as file:
            file.write("accelerator\\n" if on_accelerator else "host\\n")
        return np.asarray(x) if "loader" in os.environ["HOW"] else x, np.full((8, 1), index % 2, np.float32)

    class Data(keras.utils.PyDataset):
        epochs = 0
        def __len__(self):
            return 6
        def __getitem__(self, index):
            return batch(index)
        def on_epoch_end(self):
            self.epochs += 1

    def keep_to_cpu(*worker):
        jaxplace.cpu_only()

    class Batches:
        def __len__(self):
            return 6
        def __getitem__(self, index):
            return batch(index)

    if __name__ == "__main__":
        how = os.environ["HOW"].split()
        multiprocessing.set_start_method("fork" if "fork" in how else "spawn")
        keras.utils.set_random_seed(0)
        model = keras.Sequential([keras.Input((4,)), keras.layers.Dense(1)])
        model.compile("sgd", "mse")
        source = data = Data(workers=2) if "threads" in how else Data(workers=1, use_multiprocessing=True)
        if "pipeline" in how:
            data = jaxplace.pipeline(source)
        init = keep_to_cpu if "init" in how else None
        if "torch" in how:
            import torch
            data = torch.utils.data.DataLoader(Batches(), None, num_workers=1, worker_init_fn=init)
        if "grain" in how:
            from absl import flags
            flags.FLAGS.mark_as_parsed()
            data = grain.MapDataset.range(6).map(batch).to_iter_dataset()
            data = data.mp_prefetch(grain.MultiprocessingOptions(1), worker_init_fn=init)
        options = {} if "loader" in how else {"class_weight": {0: 1, 1: 3}}
        with jaxplace.on("cpu") if "scope" in how else contextlib.nullcontext():
            losses = model.fit(data, epochs=2, shuffle=False, verbose=0, **options).history["loss"]
        trained_on_cpu = model.weights[0].value.device.client is jax.local_devices(backend="cpu")[0].client
        print(json.dumps([losses, source.epochs, trained_on_cpu, sorted(set(open("places").read().split()))]))
"""


@pytest.fixture
def fit_keras(script, tmp_path):
    def run(how, check=True):
        (tmp_path / "places").unlink(missing_ok=True)
        env = {"HOW": how, "KERAS_HOME": str(tmp_path)}
        process, report = run_and_report(script(KERAS), "--simulate", cwd=tmp_path, env=env, check=check)
        return json.loads(process.stdout) if check else process.stderr, report

    return run


def test_a_pipeline_keeps_a_py_datasets_workers_off_the_accelerator(fit_keras):
    (losses, epochs, _, places), report = fit_keras("plain")
    (finding,) = report["findings"]
    assert (finding["rule"], places) == ("worker-opened-accelerator", ["accelerator"])
    assert "`jaxplace.pipeline(dataset)`" in finding["remedy"]
    for how in ("pipeline", "pipeline threads"):
        result, report = fit_keras(how)
        assert result == [losses, epochs, False, ["host"]]
        assert (report["findings"], report["doubts"]) == ([], [])


def test_a_scope_around_fit_is_not_called_clean(fit_keras):
    (_, _, trained_on_cpu, _), report = fit_keras("scope threads")
    assert trained_on_cpu
    assert "a scope took train_step" in report["doubts"][0]


def test_forked_workers_get_an_error_and_not_a_hang(fit_keras):
    assert "set_start_method('spawn')" in fit_keras("pipeline fork", check=False)[0]


@pytest.mark.parametrize("library", ["grain", "torch"])
def test_another_loaders_workers_under_keras_keep_to_the_cpu_by_their_init_function(library, fit_keras):
    pytest.importorskip(library)
    (losses, _, _, places), report = fit_keras(f"{library} loader")
    (finding,) = report["findings"]
    assert (finding["rule"], places) == ("worker-opened-accelerator", ["accelerator"])
    assert "`worker_init_fn` that calls `jaxplace.cpu_only()`" in finding["remedy"]
    result, report = fit_keras(f"{library} loader init")
    assert (result, report["findings"]) == ([losses, 0, False, ["host"]], [])


NUMPYRO = """
    import jax, numpy as np, numpyro, numpyro.distributions as dist
    from numpyro.infer import HMC, MCMC, Predictive

    def model(y=None):
        mean = 0
        for index in range({sites}):
            mean = numpyro.sample(f"x{{index}}", dist.Normal(mean, jax.numpy.ones(())))
        numpyro.sample("y", dist.Normal(mean, 1), obs=y)

    {decorator}
    def fit(key, y):
        mcmc = MCMC(HMC(model), num_warmup=2, num_samples=2, progress_bar=False)
        mcmc.run(key, y)
        return mcmc.get_samples()

    for seed in range({fits}):
        samples = fit(jax.random.key(seed), np.float32(seed))
    print(Predictive(model, samples)(jax.random.key(2))["y"].mean())
"""


def test_two_fits_and_a_prediction_are_no_loop(script):
    _, report = run_and_report(script(NUMPYRO.format(sites=6, fits=2, decorator="")), "--simulate")
    assert report["totals"]["syncs"] > 30  # The waits are there, in NumPyro's set-up.
    assert report["findings"] == []


def test_many_fits_compile_once_inside_jit(script):
    def report(decorator):
        return run_and_report(script(NUMPYRO.format(sites=1, fits=8, decorator=decorator)), "--simulate")[1]

    before, after = report(""), report("@jax.jit")
    remedies = {finding["rule"]: finding["remedy"] for finding in before["findings"]}
    assert "sync-in-loop" not in remedies
    assert "in one function for `jax.jit`" in remedies["recompile"]
    assert after["findings"] == []
    assert after["totals"]["compiles"] <= before["totals"]["compiles"] - 7
