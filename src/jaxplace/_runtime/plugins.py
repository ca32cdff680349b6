"""Finds which of the hardware's own compilers are installed, and keeps libtpu off the network.

JAX starts the CUDA plugin wherever it can import it, and with no GPU prints a traceback. So the plugin may
live in a folder of its own, which only the compiler's process has on its path.
"""

import functools
import importlib.metadata
import os
import shlex
import shutil
import subprocess
import sys

from jaxplace._hardware.chips import Hardware

COMPILERS = {"gpu": "cuda", "tpu": "tpu"}
WITHOUT_NETWORK = ("unshare", "--map-root-user", "--net")
_PACKAGES = {"cuda": ("jax-cuda13-pjrt", "jax-cuda13-plugin", "nvidia-cuda-nvcc"), "tpu": ("libtpu",)}


def cuda_folder() -> str:
    """Return the folder in which the CUDA plugin is looked for first."""
    return os.path.abspath(os.environ.get("JAXPLACE_CUDA_DIR") or os.path.join(sys.prefix, "jaxplace-cuda"))


@functools.cache
def why_not(platform: str) -> str:
    """Return why this platform's compiler cannot be used, or an empty string if it can."""
    return _why_not_cuda() if platform == "gpu" else _why_not_tpu()


def _why_not_cuda() -> str:
    plugin = _version("jax-cuda13-plugin")
    jaxlib = _version("jaxlib")
    packages = f"jax-cuda13-plugin=={jaxlib} nvidia-cuda-nvcc"
    remedy = f"pip install -U --target {shlex.quote(cuda_folder())} {packages}"
    if not all(map(_version, _PACKAGES["cuda"])):
        if sys.platform != "linux":
            return "XLA's GPU compiler exists only for Linux"
        return f"XLA's GPU compiler is not installed (`{remedy}`)"
    if plugin.split(".")[:3] != jaxlib.split(".")[:3]:
        return f"the CUDA plugin is for jaxlib {plugin}, not {jaxlib} (`{remedy}`)"
    return ""


def _why_not_tpu() -> str:
    if not _version("libtpu"):
        return "jaxplace[fit-tpu] is not installed (it exists only for Linux)"
    if not _can_leave_network():
        return "libtpu is only run with no network, and `unshare --net` is not allowed here"
    return ""


def _can_leave_network() -> bool:
    """Return whether this user may start a process in a network namespace of its own."""
    found = shutil.which(WITHOUT_NETWORK[0])
    return bool(found) and subprocess.run([*WITHOUT_NETWORK, "true"], capture_output=True).returncode == 0


def tpu_environment(hardware: Hardware) -> dict[str, str]:
    """Return the variables that tell libtpu its hardware. Without them it asks a cloud's metadata server."""
    family = {"v5e": "v5litepod"}.get(hardware.chip.family, hardware.chip.family)
    return {
        "TPU_SKIP_MDS_QUERY": "1",
        "TPU_WORKER_HOSTNAMES": "localhost",
        "TPU_WORKER_ID": "0",
        "TPU_ACCELERATOR_TYPE": f"{family}-{hardware.devices * hardware.chip.cores}",
        "ENABLE_RUNTIME_UPTIME_TELEMETRY": "0",
        "TPU_LOG_DIR": "disabled",
        "ALLOW_MULTIPLE_LIBTPU_LOAD": "1",  # Or it takes a lock that is meant for a real TPU.
    }


def hide_libtpu() -> None:
    """Keep JAX from importing libtpu, which it does wherever that is installed.

    Only the compiler's process, which has no network, may load it.
    """
    sys.modules.setdefault("libtpu", None)  # type: ignore[arg-type]


def expose_only(compiler: str) -> None:
    """Prepare the compiler's own process, before it imports JAX."""
    if compiler != "tpu":
        hide_libtpu()
    if compiler == "cuda":
        sys.path.insert(0, cuda_folder())


@functools.cache
def versions(compiler: str) -> str:
    """Return the releases that a compiler's answers depend on."""
    names = ["jax", "jaxlib", *_PACKAGES.get(compiler, ())]
    return " ".join(f"{name}=={_version(name)}" for name in names)


def _version(package: str) -> str:
    """Return a package's version, or an empty string if it is not installed."""
    found = importlib.metadata.distributions(name=package, path=[cuda_folder(), *sys.path])
    return next((distribution.version for distribution in found), "")
