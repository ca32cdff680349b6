"""`jaxplace hardware`: lists what `--as` takes."""

import argparse
import os

from jaxplace import _config
from jaxplace._hardware import allocator
from jaxplace._hardware.chips import Chip, Hardware
from jaxplace._hardware.prices import Price
from jaxplace._runtime import plugins
from jaxplace._sizes import format_size
from jaxplace._text import table

_HEADINGS = [
    "name",
    "8 devices",
    "kind",
    "memory",
    "limit",
    "TFLOP/s",
    "GB/s",
    "link",
    "$/h",
    "memory from",
]


def configure(parser: argparse.ArgumentParser) -> None:
    parser.epilog = "Add your own under [tool.jaxplace.hardware] in pyproject.toml."


def execute(args: argparse.Namespace) -> int:
    prices = _config.prices()
    print(table(_HEADINGS, [_row(chip, prices.get(chip.name)) for chip in _config.chips().values()]))
    print("\nTFLOP/s are the peak in 16 bits, and GB/s the memory's bandwidth. List prices are indicative.")
    for platform, name in plugins.COMPILERS.items():
        state = f"{name}, installed"
        if missing := plugins.why_not(platform):
            state = f"the CPU's, whose temporaries are rough, because {missing}"
        print(f"Compiler for {platform.upper()}s: {state}.")
    return 0


def _row(chip: Chip, price: Price | None) -> list[str]:
    dollars = f"{price.dollars:.2f}" if price else ""
    return [
        chip.name,
        Hardware(chip, 8).name,
        chip.kind,
        format_size(chip.memory),
        format_size(allocator.pool(chip, os.environ).limit()),
        f"{(chip.float16_flops or chip.float32_flops) / 1e12:,.0f}",
        f"{chip.memory_bandwidth / 1e9:,.0f}",
        chip.link,
        dollars,
        chip.source,
    ]
