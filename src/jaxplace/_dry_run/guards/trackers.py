"""Puts experiment trackers and model hubs into their offline modes, so that a closed network is no error.

It is `network` that stops values from being sent. A client that is not listed here finds its server down.
"""

import functools
from collections.abc import Callable, Iterator
from pathlib import Path
from types import ModuleType
from typing import Any

from jaxplace._dry_run.guards.refusals import RefusedConnection, refusal_behind
from jaxplace._runtime import patches
from jaxplace._runtime.patches import Patch

Function = Callable[..., object]

OFFLINE = {
    "CLEARML_OFFLINE_MODE": "1",
    "COMET_AUTO_LOG_DISABLE": "1",  # For `comet_ml.Experiment`, which has no offline mode.
    "COMET_START_ONLINE": "0",
    "HF_DATASETS_OFFLINE": "1",
    "HF_HUB_OFFLINE": "1",
    "MLFLOW_ALLOW_FILE_STORE": "true",
    "MLFLOW_DISABLE_TELEMETRY": "true",
    "NEPTUNE_MODE": "offline",
    "WANDB_ERROR_REPORTING": "false",
    "WANDB_MODE": "offline",
}


def install(scratch: Path) -> None:
    """Patch the calls by which a program would override those variables, once it imports their modules."""

    def without(keyword: str, original: Function) -> Function:
        return lambda *args, **kwargs: original(*args, **kwargs | {keyword: None})

    def local_store(original: Callable[..., str]) -> Function:
        # MLflow has no offline mode. It gets an empty store in place of any server.
        def resolve(*args: object, **kwargs: object) -> str:
            uri = original(*args, **kwargs)
            is_remote = str(uri).startswith(("http", "databricks", "postgres", "mysql", "mssql"))
            return (scratch / "mlruns").as_uri() if is_remote else uri

        return resolve

    _patch("wandb", "init", functools.partial(without, "mode"))
    _patch("neptune", "init_run", functools.partial(without, "mode"))
    _patch("comet_ml", "start", functools.partial(without, "online"))
    _patch("mlflow.tracking._tracking_service.utils", "_resolve_tracking_uri", local_store)
    _patch("mlflow.tracking._model_registry.utils", "_resolve_registry_uri", local_store)
    patches.apply_when_imported("huggingface_hub.errors", _hub)
    patches.apply_when_imported(
        "urllib3.util.retry", lambda retry: [Patch(retry.Retry, "increment", _give_up)]
    )


def _give_up(original: Function) -> Function:
    """Wrap urllib3's count of retries, so that a refusal is not retried. tfds would back off for minutes."""

    def increment(retry: Any, *args: object, **kwargs: Any) -> object:
        return original(retry.new(total=0) if refusal_behind(kwargs.get("error")) else retry, *args, **kwargs)

    return increment


def _hub(errors: ModuleType) -> Iterator[Patch]:
    """Yield a patch that shows the guard behind the error of the Hub's offline mode, as at an upload."""

    def wrap(original: Callable[..., None]) -> Function:
        def init(error: Exception, *args: object) -> None:
            original(error, *args)
            error.__cause__ = RefusedConnection.of("the Hugging Face Hub")

        return init

    if hasattr(errors, "OfflineModeIsEnabled"):
        yield Patch(errors.OfflineModeIsEnabled, "__init__", wrap)


def _patch(module: str, name: str, wrap: Callable[..., Function]) -> None:
    """Patch a function of a module if it has one. A folder of logs named `wandb` is a module too."""

    def found(owner: ModuleType) -> list[Patch]:
        return [Patch(owner, name, wrap)] if name in vars(owner) else []

    patches.apply_when_imported(module, found)
