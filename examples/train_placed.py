"""The same training run with jaxplace: `pipeline` for the loader, `device=` for the buffer, and a check."""

import digits
import jax
import numpy as np

import jaxplace
from jaxplace import numpy as jnp


def augment(batch, rng):
    key = jax.random.key(rng.integers(2**31))
    noise = 0.1 * jax.random.normal(key, batch["image"].shape)
    return batch | {"image": np.asarray(jnp.clip(batch["image"] + noise, 0, 1))}


@jaxplace.jit
def step(params, optimiser_state, batch):
    *state, loss = digits.update(params, optimiser_state, batch)
    jaxplace.check(jnp.isfinite(loss), "the loss diverged to {loss}", loss=loss)
    return state


def main():
    train, test = digits.load()
    state = jaxplace.create(digits.initial_state, to="accelerator")
    # Test predictions by step, for an ensemble. They are kept off the accelerator.
    history = jnp.zeros((400, 360, 10), device="cpu")

    for index, batch in enumerate(jaxplace.pipeline(digits.loader(train, augment))):
        state = step(*state, batch)
        if index % 20 == 19:
            predictions = digits.predict(state[0], test["image"])
            history = history.at[index].set(jaxplace.put(predictions, "cpu"))
    jaxplace.flush()

    print(f"accuracy {np.mean(np.asarray(history).sum(0).argmax(1) == test['label']):.2%}")


if __name__ == "__main__":
    main()
