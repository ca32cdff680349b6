"""What `fit --diff --unsafe-fixes` is predicted to gain on plain programs, as a Markdown table.

It needs XLA's GPU compiler, and no GPU. Arguments pick the programs whose commands contain any of them.
"""

import json
import re
import resource
import shlex
import statistics
import subprocess
import sys
from pathlib import Path
from typing import NamedTuple

ROOT = Path(__file__).parent.parent
MEASURED = """conjugate_gradient deep_nnx deep_nnx_fixed eager_descent embeddings experts gaussian_process
gpt_linen kmeans llama_scan long_context_fixed lstm monte_carlo nbody offloaded_adam physics_informed
policy_gradient radiance resnet small_cnn spectral stencil volumes wave_solver wave_solver_fixed"""
PROGRAMS = {
    **{f"tests/hardware/measured/{name}.py": "h200" for name in MEASURED.split()},
    "benchmarks/programs/bfloat16_on_turing.py": "t4",
    "benchmarks/programs/long_scalar_scan.py": "t4",
    "benchmarks/programs/column_against_row.py": "a100-40",
    "benchmarks/programs/mask_in_every_layer.py": "rtx4090",
    "benchmarks/programs/ragged_experts.py": "h100",
    "examples/train_plain.py": "l4",
    "examples/decoder.py --size 8b --batch 64": "h100x8",
    "examples/finetune/train.py": "h100x8",
}


class Search(NamedTuple):
    gain: float | None  # The predicted cost before, over that after. None unless the program fitted before.
    chosen: list[str]
    dropped: list[str]
    trials: int
    seconds: float  # Of CPU time, in all the command's processes.


def cpu_seconds():
    usage = resource.getrusage(resource.RUSAGE_CHILDREN)
    return usage.ru_utime + usage.ru_stime


def searched(program, hardware):
    command = [sys.executable, "-m", "jaxplace", "fit", "--as", hardware, "--diff", "--unsafe-fixes"]
    begun = cpu_seconds()
    process = subprocess.run(
        [*command, "--format", "json", *shlex.split(program)], cwd=ROOT, capture_output=True, text=True
    )
    assert process.stdout, process.stderr
    (result,) = json.loads(process.stdout)["results"]
    patch = result["patch"] or {"dropped": [], "trials": 0}
    gain = None
    if result["fits"]:
        span = "run_seconds" if patch["run_seconds"] and patch["original_run_seconds"] else "step_seconds"
        gain = patch[f"original_{span}"] / patch[span] if patch[span] else 1.0
    chosen = [fix["fix"] for fix in result["fixes"] if fix["chosen"]]
    dropped = [fix["fix"] for fix in patch["dropped"]]
    return Search(gain, chosen, dropped, patch["trials"], cpu_seconds() - begun)


def listed(fixes):
    return ", ".join(f"`{fix}`" for fix in dict.fromkeys(fixes))


def main(words):
    print("| Program | Hardware | Gain | Fixes | Tried and dropped | Trials | CPU seconds |")
    print("|---|---|--:|---|---|--:|--:|", flush=True)
    searches = []
    for program, hardware in PROGRAMS.items():
        if not words or any(word in program for word in words):
            found = searched(program, hardware)
            searches.append(found)
            name = re.sub(r"^(examples|.*/(measured|programs))/| .*", "", program)
            gain = f"{found.gain:.2f}" if found.gain else "did not fit"
            cells = f"`{name}`", f"`{hardware}`", gain, listed(found.chosen), listed(found.dropped)
            print(f"| {' | '.join(cells)} | {found.trials} | {found.seconds:.0f} |", flush=True)
    fitted = [each for each in searches if each.gain]
    groups = {
        "that fitted": fitted,
        "of those for which a fix for time was tried": [
            e for e in fitted if {*e.chosen, *e.dropped} - {"donate"}
        ],
        "of those for which one was kept": [e for e in fitted if {*e.chosen} - {"donate"}],
    }
    print()
    for name, group in groups.items():
        if group:
            median = statistics.median(each.gain for each in group)
            print(f"The median gain is {median:.2f} for the {len(group)} {name}.")
    print(f"The most trials were {max(each.trials for each in searches)}.")


if __name__ == "__main__":
    main(sys.argv[1:])
