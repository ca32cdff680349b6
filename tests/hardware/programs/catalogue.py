"""Prints the findings and totals of each example in the catalogue."""

import json
import linecache
import multiprocessing
from concurrent.futures import ThreadPoolExecutor

import jax
import jax.numpy as jnp
import numpy as np

import jaxplace
from jaxplace._findings import RULES

NAMES = {"jax": jax, "jnp": jnp, "np": np, "jaxplace": jaxplace}
NAMES |= {"ThreadPoolExecutor": ThreadPoolExecutor, "get_context": multiprocessing.get_context}
NEED_A_PROCESS = {"import-time-array", "remote-device", "out-of-memory", "worker-opened-accelerator"}
NEED_A_PROCESS |= {"incompatible-devices", "offloaded-operand", "missing-cpu-backend", "absent-device"}
EXACT = ("syncs", "to_host_bytes", "to_device_bytes", "between_devices_bytes", "accelerator_computations")

results = {}
for name in (name for name, rule in RULES.items() if rule.run and name not in NEED_A_PROCESS):
    for kind in ("bad", "good"):
        source, file = getattr(RULES[name], kind), f"/{name}-{kind}.py"
        linecache.cache[file] = len(source), None, source.splitlines(keepends=True), file
        try:
            with jaxplace.watch() as trace:
                exec(compile(source, file, "exec"), dict(NAMES))
        except Exception as error:
            results[f"{name}, {kind}"] = {"error": repr(error)[:200]}
        else:
            totals = {key: trace.totals[key] for key in EXACT}
            results[f"{name}, {kind}"] = {"findings": sorted({f.rule for f in trace.findings}), **totals}
print(json.dumps(results))
