"""Trains the classifier as people write it. Everything here looks right, and on a laptop it is."""

import digits
import jax
import jax.numpy as jnp
import numpy as np


def augment(batch, rng):
    key = jax.random.key(rng.integers(2**31))
    noise = 0.1 * jax.random.normal(key, batch["image"].shape)
    return batch | {"image": np.asarray(jnp.clip(batch["image"] + noise, 0, 1))}


step = jax.jit(digits.update)


def main():
    cpu, gpu = jax.local_devices(backend="cpu")[0], jax.local_devices()[0]
    train, test = digits.load()
    state = jax.device_put(digits.initial_state(), gpu)
    # Test predictions by step, for an ensemble. They are kept off the accelerator.
    history = jnp.zeros((400, 360, 10), device=cpu)

    with jax.default_device(cpu):
        for index, batch in enumerate(digits.loader(train, augment)):
            *state, loss = step(*state, batch)
            assert jnp.isfinite(loss), "the loss diverged"
            if index % 20 == 19:
                predictions = digits.predict(state[0], test["image"])
                history = history.at[index].set(jax.device_put(predictions, cpu))

    print(f"accuracy {np.mean(np.asarray(history).sum(0).argmax(1) == test['label']):.2%}")


if __name__ == "__main__":
    main()
