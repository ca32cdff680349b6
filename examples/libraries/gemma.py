"""Fine-tunes keras-hub's Gemma over all devices with `ModelParallel`, or generates with it.

The weights are random and the tokens are made up, so nothing is downloaded.
"""

import argparse
import os

os.environ["KERAS_BACKEND"] = "jax"

import keras
import keras_hub
import numpy as np

SIZES = {
    "7b": {
        "vocabulary_size": 256_000,
        "num_layers": 28,
        "num_query_heads": 16,
        "num_key_value_heads": 16,
        "hidden_dim": 3072,
        "intermediate_dim": 49_152,
        "head_dim": 256,
    },
    "small": {
        "vocabulary_size": 256_000,
        "num_layers": 1,
        "num_query_heads": 16,
        "num_key_value_heads": 16,
        "hidden_dim": 3072,
        "intermediate_dim": 49_152,
        "head_dim": 256,
    },
}

parser = argparse.ArgumentParser()
parser.add_argument("task", choices=["fit", "generate"])
parser.add_argument("--size", choices=SIZES, default="7b")
parser.add_argument("--batch", type=int, default=2)
parser.add_argument("--length", type=int, default=512)
args = parser.parse_args()

devices = keras.distribution.list_devices()
mesh = keras.distribution.DeviceMesh((1, len(devices)), ["batch", "model"], devices)
layout_map = keras_hub.models.GemmaBackbone.get_layout_map(mesh)
keras.distribution.set_distribution(
    keras.distribution.ModelParallel(layout_map=layout_map, batch_dim_name="batch")
)

backbone = keras_hub.models.GemmaBackbone(**SIZES[args.size])
model = keras_hub.models.GemmaCausalLM(backbone, preprocessor=None)
rng = np.random.default_rng(0)


def examples(batches):
    tokens = rng.integers(1, backbone.vocabulary_size, (batches * args.batch, args.length + 1), "int32")
    inputs = {"token_ids": tokens[:, :-1], "padding_mask": np.ones_like(tokens[:, :-1], bool)}
    return inputs, tokens[:, 1:]


if args.task == "fit":
    model.compile(
        loss=keras.losses.SparseCategoricalCrossentropy(from_logits=True),
        optimizer=keras.optimizers.AdamW(learning_rate=5e-5, weight_decay=0.01),
        weighted_metrics=[keras.metrics.SparseCategoricalAccuracy()],
    )
    history = model.fit(*examples(1000), batch_size=args.batch, epochs=3, validation_data=examples(200))
    print("Validated", len(history.history["val_loss"]), "times")
else:
    prompts, _ = examples(1)
    prompts["padding_mask"][:, 16:] = False
    print("Generated", model.generate(prompts, stop_token_ids=None)["token_ids"].shape)
