"""The data and the model that both training programs use: handwritten digits, and a small classifier."""

import flax.linen as nn
import grain
import jax
import jax.numpy as jnp
import numpy as np
import optax
from absl import flags

BATCH = 64
EPOCHS = 12
OPTIMISER = optax.adam(2e-3)


class Classifier(nn.Module):
    @nn.compact
    def __call__(self, images):
        hidden = images.reshape(len(images), -1)
        for width in (512, 512):
            hidden = nn.relu(nn.Dense(width)(hidden))
        return nn.Dense(10)(hidden)


def load():
    """Training examples, as a list, and test examples, as one batch."""
    from sklearn.datasets import load_digits  # Here, because worker processes have no use for it.

    digits = load_digits()
    order = np.random.default_rng(0).permutation(len(digits.target))
    images, labels = (digits.images[order] / 16).astype(np.float32), digits.target[order].astype(np.int32)
    train = [{"image": image, "label": label} for image, label in zip(images, labels, strict=True)][360:]
    return train, {"image": images[:360], "label": labels[:360]}


def loader(examples, augment):
    flags.FLAGS.mark_as_parsed()  # Grain reads absl's flags when it starts workers.
    dataset = grain.MapDataset.source(examples).seed(0).shuffle().repeat(EPOCHS)
    dataset = dataset.batch(BATCH, drop_remainder=True).random_map(augment)
    dataset = dataset.to_iter_dataset(grain.ReadOptions(num_threads=2, prefetch_buffer_size=4))
    # Batches this small gain nothing from shared memory, which Grain leaves for Python to warn about.
    options = grain.experimental.DatasetOptions(min_shm_size=2**20)
    dataset = grain.experimental.WithOptionsIterDataset(dataset, options)
    return dataset.mp_prefetch(grain.MultiprocessingOptions(num_workers=2))


@jax.jit
def initial_state():
    params = Classifier().init(jax.random.key(0), jnp.zeros((1, 8, 8)))
    return params, OPTIMISER.init(params)


def update(params, optimiser_state, batch):
    def loss_of(params):
        logits = Classifier().apply(params, batch["image"])
        return optax.softmax_cross_entropy_with_integer_labels(logits, batch["label"]).mean()

    loss, gradients = jax.value_and_grad(loss_of)(params)
    updates, optimiser_state = OPTIMISER.update(gradients, optimiser_state)
    return optax.apply_updates(params, updates), optimiser_state, loss


@jax.jit
def predict(params, images):
    return jax.nn.softmax(Classifier().apply(params, images))
