"""A Keras 3 classifier on the JAX backend: fit, evaluate, predict, save and load."""

import os
import tempfile

os.environ["KERAS_BACKEND"] = "jax"

import keras
import numpy as np

keras.utils.set_random_seed(0)
x = np.random.default_rng(0).normal(size=(640, 1024)).astype(np.float32)
y = (x[:, 0] > 0).astype(np.int32)

model = keras.Sequential(
    [
        keras.Input((1024,)),
        keras.layers.Dense(1024, activation="relu"),
        keras.layers.Dropout(0.1),
        keras.layers.Dense(2),
    ]
)
loss = keras.losses.SparseCategoricalCrossentropy(from_logits=True)
model.compile("adam", loss, metrics=["accuracy"])
history = model.fit(x[:256], y[:256], epochs=10, validation_split=0.25)
model.fit(x, y, verbose=0)
model.fit(x, y, verbose=0, callbacks=[keras.callbacks.TerminateOnNaN()])  # finding: sync-in-loop
scores = model.evaluate(x, y, verbose=0)
predicted = model.predict(x, verbose=0)
for row in x[:20]:
    model.predict(row[None], verbose=0)  # finding: sync-in-loop
with tempfile.TemporaryDirectory() as folder:
    model.save(f"{folder}/model.keras")
    loaded = keras.saving.load_model(f"{folder}/model.keras")
print("result", history.history, scores, predicted.sum(), loaded(x[:4]).sum())
