"""Reads the labels that a trace gives to places: `gpu:0`, `gpu:0,1`, `cpu:0`, `pinned_host` and `host`."""

from typing import Literal

HOST = "host"  # NumPy's memory, as opposed to a JAX array's on "cpu:0" or in "pinned_host".
PINNED = "pinned_host"

Direction = Literal["to_host", "to_device", "between_devices"]


def on_accelerator(label: str) -> bool:
    """Return whether a label names an accelerator's own memory."""
    return bool(label) and not label.startswith(("cpu", HOST, PINNED))


def includes(devices: str, device: str) -> bool:
    """Return whether a label such as `gpu:0,1` includes one such as `gpu:1`."""
    return device.partition(":")[2] in devices.partition(":")[2].split(",")


def direction(source: str, target: str) -> Direction | None:
    """Return which way data goes between two labels, or None if no accelerator takes part."""
    if not source or not target:
        return None
    if on_accelerator(source):
        return "between_devices" if on_accelerator(target) else "to_host"
    return "to_device" if on_accelerator(target) else None
