"""Reads other people's measurements of other GPUs. CONTRIBUTING.md says where each table is from.

Every fifth row is left out of the fit, to judge it by.
"""

import csv
import lzma
import zlib
from pathlib import Path
from typing import NamedTuple

from jaxplace._cost import collectives
from jaxplace._cost import kernels as models
from jaxplace._cost.kernels import products
from jaxplace._hardware.chips import PRESETS, Hardware
from jaxplace._model import kernels
from jaxplace._model.kernels import Work

NEUSIGHT = {
    "NVIDIA L4": "l4",
    "Tesla T4": "t4",
    "Tesla V100-PCIE-32GB": "v100",
    "NVIDIA H100 80GB HBM3": "h100",
}
NEUSIGHT["NVIDIA A100 80GB PCIe"] = "a100-80"
XLA = {"sm_100_GB200": "gb200", "sm_103": "gb300"}


class Row(NamedTuple):
    """One measured product or collective."""

    table: str  # The one in rates.toml that it bears on.
    chip: str
    work: Work
    devices: int
    seconds: float

    @property
    def is_left_out(self):
        return zlib.crc32(repr((self.chip, self.work[:5], self.devices)).encode()) % 5 == 0

    def predicted(self):
        chip = PRESETS[self.chip]
        if self.devices > 1:
            return collectives.time(self.work, range(self.devices), Hardware(chip, self.devices))[1]
        latency, busy, _ = models.time(self.work, chip)
        return products.throttled(latency + busy, products.matrix_seconds(self.work, chip), chip)


def read(folder):
    """Yield the rows of the four tables in a folder."""

    def rows(name):
        with lzma.open(Path(folder, f"{name}.csv.xz"), "rt") as file:
            yield from csv.DictReader(file)

    for row in rows("products"):
        yield _product("product", row["gpu"], row, "bfloat16", 2)
    for row in rows("products_float32"):
        if row["gpu"] in NEUSIGHT and row["operation"] == "linear":
            yield _product("float32", NEUSIGHT[row["gpu"]], row, "float32", 4)
    for row in rows("collectives_nccl"):
        kind = row["collective"].replace("_", "-").replace("alltoall", "all-to-all")
        yield _collective(row["gpu"], kind, row["devices"], row["bytes"], float(row["microseconds"]) / 1e6)
    for row in rows("collectives_xla"):
        # It has rows of other hosts too, which are slower than NCCL alone at small sizes, and sizes its
        # reduce-scatters differently.
        is_needed = row["device"] == "sm_103" or int(row["group"] or 0) > 8
        if row["device"] in XLA and is_needed and row["op"].startswith("all-") and float(row["bytes_per_s"]):
            seconds = int(row["result_bytes"]) / float(row["bytes_per_s"])
            yield _collective(XLA[row["device"]], row["op"], row["group"], row["result_bytes"], seconds)


def _product(table, chip, row, dtype, width):
    batch, m, n, k = (int(row[name]) for name in ("batch", "m", "n", "k"))
    sizes = batch * (m + n) * k * width, batch * m * n * width, 2 * batch * m * n * k
    work = Work(kernels.PRODUCT, "kk", (batch, m, n, k, 1), dtype, *sizes)
    return Row(f"{table} {chip}", chip, work, 1, float(row["microseconds"]) / 1e6)


def _collective(chip, kind, devices, nbytes, seconds):
    table = f"{PRESETS[chip].link} {collectives.family(kind)} {chip}"
    return Row(table, chip, Work(kind, read=int(nbytes)), int(devices), seconds)
