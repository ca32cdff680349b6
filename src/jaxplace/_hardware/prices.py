"""Public on-demand list prices, in US dollars for one device and one hour. Sources: docs/cheapest.md."""

from typing import NamedTuple


class Price(NamedTuple):
    dollars: float
    source: str = ""  # Who listed it, and when. Empty if it is the user's own.


_LISTS = {
    "RunPod, September 2026": {
        "rtx3090": 0.50,
        "rtx4090": 0.74,
        "rtx5090": 0.99,
        "rtxpro6000": 2.09,
        "l4": 0.49,
        "a40": 0.49,
        "a6000": 0.53,
        "l40s": 1.09,
        "a100-80-pcie": 1.59,
        "a100-80": 1.59,
        "h100-pcie": 2.89,
        "h100": 3.49,
        "h200": 4.59,
        "b200": 6.79,
        "b300": 7.89,
    },
    "Lambda, September 2026": {"v100": 0.79, "a100-40": 1.99, "gh200": 2.29},
    "Modal, 2026": {"t4": 0.59, "a10g": 1.10},
    "Google Cloud, 2026": {"v4": 3.22, "v5e": 1.20, "v5p": 4.20, "v6e": 2.70},
}
LIST_PRICES = {
    chip: Price(dollars, source) for source, listed in _LISTS.items() for chip, dollars in listed.items()
}
