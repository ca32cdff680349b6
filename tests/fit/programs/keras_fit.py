"""A 12-billion-parameter Keras model, split over all its GPUs."""

import os

os.environ["KERAS_BACKEND"] = "jax"

import keras
import numpy as np

devices = keras.distribution.list_devices("gpu")
mesh = keras.distribution.DeviceMesh((1, len(devices)), ["batch", "model"], devices)
layouts = keras.distribution.LayoutMap(mesh)
layouts[".*wide.*kernel"] = (None, "model")
keras.distribution.set_distribution(keras.distribution.ModelParallel(layout_map=layouts))

layers = [keras.layers.Dense(32768, name=f"wide{index}") for index in range(12)]
model = keras.Sequential([keras.Input((1024,)), *layers, keras.layers.Dense(1)])
model.compile(keras.optimizers.Adam(), "mse")
model.fit(np.ones((4096, 1024), np.float32), np.ones(4096, np.float32), epochs=1000, verbose=0)
