"""Prints `fit`'s predicted step times beside published runs, as the table in docs/time.md.

It needs XLA's GPU compiler. Give words to run only the rows whose name or hardware has one of them.
"""

import json
import os
import statistics
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

PROGRAMS = Path(__file__).with_name("published")
# Those of the published flags that this XLA still has, and that most change a schedule.
FLAGS = "--xla_gpu_enable_latency_hiding_scheduler=true --xla_gpu_enable_triton_gemm=false"
MAXTEXT_FLAGS = f"{FLAGS} --xla_disable_hlo_passes=rematerialization"
FLAGS_OF = {"Pax": FLAGS, "MaxText": MAXTEXT_FLAGS, "Google": MAXTEXT_FLAGS, "Hespas": MAXTEXT_FLAGS}


class Run(NamedTuple):
    name: str
    source: str
    command: str
    seconds: dict[str, float]  # By hardware: as published, or a batch over the published throughput.


PRODUCTS = "--keep qkv mix gate up down"
LLAMA_7B = f"transformer.py llama-7b --batch 2 {PRODUCTS} context --shard 8 --unroll"
LLAMA_70B = "transformer.py llama-70b --batch 2 --keep qkv context mix --shard 128"
LLAMA_70B_FP8 = "transformer.py llama-70b --batch 8 --keep --shard 256 --fp8"
SMALL_LLAMA = f"--batch 1 {PRODUCTS} context --shard 4 --unroll --attention xla --weights bfloat16"
GPT_126M = "transformer.py gpt-126m --batch 4 --unroll --attention xla"
GPT_5B = f"transformer.py gpt-5b --batch 8 {PRODUCTS} --shard 256"
GPT_175B = "transformer.py gpt-175b --batch 6 --keep --shard 256"
VIT = "transformer.py vit-b16 --batch 512 --attention xla --unroll"
SMALL_HOSTS = "a100-40x4", "h100x4", "h200x4", "b200x4"
SMALL_SECONDS = {
    "100m": (0.09, 0.04, 0.03, 0.02),
    "200m": (0.17, 0.07, 0.05, 0.04),
    "500m": (0.39, 0.14, 0.12, 0.08),
    "1b": (0.75, 0.28, 0.23, 0.16),
    "2b": (1.21, 0.48, 0.42, 0.25),
    "3b": (1.68, 0.65, 0.53, 0.34),
}
RUNS = [
    Run("Llama 2 7B", "MaxText", LLAMA_7B, {"h100x8": 0.721}),
    Run("Llama 3.1 70B", "Google", LLAMA_70B, {"h200x256": 15.516}),
    Run("Llama 3.1 70B, fp8", "Google", LLAMA_70B_FP8, {"b200x256": 20.935}),
    Run("GPT 126M", "Pax", GPT_126M, {"a100-80x64": 256 / 2526.72, "h100x64": 256 / 4709.12}),
    Run("GPT 5B", "Pax", GPT_5B, {"a100-80x256": 2048 / 718.19, "h100x256": 2048 / 1657.24}),
    Run("GPT 175B", "Pax", GPT_175B, {"a100-80x256": 1536 / 20.44, "h100x256": 1536 / 51.00}),
    Run("GPT 5B, fp8", "Pax", f"{GPT_5B} --fp8", {"h100x256": 2048 / 2374.66}),
    Run("GPT 175B, fp8", "Pax", f"{GPT_175B} --fp8", {"h100x256": 1536 / 84.45}),
    Run("ViT-B/16", "ViT", VIT, {"a100-80x8": 4096 / 7200.38, "h100x8": 4096 / 11669.52}),
    Run("ResNet-50, float16", "Flax", "resnet.py --batch 256 --dtype float16", {"v100x8": 18000 / 62499}),
    Run("ResNet-50, float32", "Flax", "resnet.py --batch 64", {"v100x8": 49320 / 250199}),
    Run(
        "Llama 2 7B, decoding", "gpt-fast", "decode.py 7b", {"a100-80x1": 1 / 104.9, "a100-80x4": 1 / 254.02}
    ),
    Run("Llama 2 70B, decoding", "gpt-fast", "decode.py 70b", {"a100-80x8": 1 / 62.50}),
]
for size, row in SMALL_SECONDS.items():
    hosts = dict(zip(SMALL_HOSTS, row, strict=True))
    RUNS.append(Run(f"Llama 3 {size.upper()}", "Hespas", f"transformer.py llama-{size} {SMALL_LLAMA}", hosts))


def predicted(run, hardware):
    script, *arguments = run.command.split()
    command = [sys.executable, "-m", "jaxplace", "fit", "--as", hardware, "--format", "json"]
    settings = {"XLA_FLAGS": FLAGS_OF.get(run.source, ""), "XLA_PYTHON_CLIENT_MEM_FRACTION": "0.9"}
    done = subprocess.run(
        [*command, PROGRAMS / script, *arguments], env=os.environ | settings, capture_output=True, text=True
    )
    result = json.loads(done.stdout)["results"][0] if done.stdout else {}
    if result.get("compiler") != "cuda" or not result["step_seconds"]:
        sys.exit(f"{run.name} on {hardware} was not timed by XLA's GPU compiler.\n{done.stderr}")
    return result["step_seconds"]


def main(words):
    print("| Run | Source | Hardware, published seconds, and the prediction's error |\n|---|---|---|")
    errors = []
    for run in RUNS:
        cells = []
        for hardware, seconds in run.seconds.items():
            if not words or any(word in f"{run.name} {run.source} {hardware}" for word in words):
                errors.append(predicted(run, hardware) / seconds - 1)
                cells.append(f"`{hardware}` {seconds:.3g} **{errors[-1]:+.0%}**")
        if cells:
            print(f"| {run.name} | {run.source} | {', '.join(cells)} |", flush=True)
    print(f"\nThe median error of these {len(errors)} is {statistics.median(map(abs, errors)):.0%}.")


if __name__ == "__main__":
    main(sys.argv[1:])
