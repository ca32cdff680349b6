"""Keeps what the fit needs of full records of a GPU's runs: python compact.py RECORD...

It drops the source lines, the autotuner's choices and the programs that did not run in a step.
"""

import json
import lzma
import re
import sys
from pathlib import Path

FOLDER = Path(__file__).with_name("h200")
KEPT = ("program", "cases", "kernels", "rounds", "profiled", "busy_seconds", "first_step_seconds")
# Of the braces at the end of a line, only those of library calls and loops say anything about the work.
NEEDS_CONFIG = re.compile(r"custom-call\(| while\(")


def shortened(line):
    if " scatter(" not in line:  # Its name says whether it is part of a gradient.
        line = re.sub(r", metadata=\{[^}]*\}", "", line)
    line = re.sub(r", (frontend_attributes|control-predecessors)=\{[^{}]*\}(?=,|$)", "", line)
    if line.endswith("{") and line.startswith(("%", "ENTRY")):
        return f"{line.partition(' (')[0]} {{"
    return line if NEEDS_CONFIG.search(line) else line.partition(", backend_config=")[0]


def compact(text):
    first, *lines = text[re.search(r"\n(%|ENTRY)", text).start() :].split("\n")
    names = {}  # Most of what is left is the names of instructions inside fusions, which no profile has.
    kept = ['HloModule m, frontend_attributes={fingerprint_before_lhs=""}', first]
    is_fused = False
    for line in map(shortened, lines):
        if line.endswith("{"):
            is_fused, names = bool(re.match(r"%(fused_|wrapped_|gemm_|triton_)", line)), {}
        elif is_fused and (name := re.match(r"\s+(?:ROOT )?(%[\w.-]+)", line)):
            names[name[1]] = f"%v{len(names)}"
            line = re.sub(r"%[\w.-]+", lambda match, names=names: names.get(match[0], match[0]), line)
        kept.append(line)
    return "\n".join(kept)


for path in map(Path, sys.argv[1:]):
    record = json.loads(lzma.decompress(path.read_bytes()))
    programs = [{"name": p["name"], "hlo": compact(p["hlo"])} for p in record["programs"] if "hlo" in p]
    kept = {key: record[key] for key in KEPT if key in record} | {"programs": programs}
    (FOLDER / path.name).write_bytes(lzma.compress(json.dumps(kept).encode(), preset=9 | lzma.PRESET_EXTREME))
