"""Names the library's own option for a fix, where the code that holds the memory is a library's."""

import re
from collections.abc import Iterator
from typing import NamedTuple

from jaxplace._fixes.case import Case, total
from jaxplace._fixes.proposal import Proposal, advice
from jaxplace._model.causes import (
    ATTENTION_SCORES,
    LOGITS,
    MAPPED_AXIS,
    OPTIMISER_STATE,
    PARAMETERS,
    SAVED_FOR_GRADIENT,
    SCAN_OUTPUTS,
)


class Option(NamedTuple):
    package: str
    causes: tuple[str, ...]
    fix: str
    message: str


OPTIONS = (
    Option(
        "keras",
        (SAVED_FOR_GRADIENT,),
        "checkpoint",
        'Build the model inside `with keras.RematScope(mode="full"):`, which checkpoints each layer. '
        "In Keras 3.16 that fails if a layer has dropout.",
    ),
    Option(
        "keras",
        (ATTENTION_SCORES,),
        "fused-attention",
        'Call `keras.config.set_dtype_policy("mixed_bfloat16")`, and give the attention layers no dropout. '
        "Keras then uses cuDNN's fused attention.",
    ),
    Option(
        "keras",
        (SAVED_FOR_GRADIENT, LOGITS),
        "accumulate",
        "Give the optimiser `gradient_accumulation_steps=N`, and divide the batch size by N.",
    ),
    Option(
        "maxtext",
        (SAVED_FOR_GRADIENT,),
        "checkpoint",
        "Pass `remat_policy=full`, unless it is set so already.",
    ),
    Option("maxtext", (ATTENTION_SCORES,), "fused-attention", "Pass `attention=cudnn_flash_jax` on GPUs."),
    Option("maxtext", (LOGITS,), "chunk-loss", "Pass `num_vocab_tiling=8`."),
    Option(
        "maxtext",
        (PARAMETERS, OPTIMISER_STATE),
        "shard",
        "Pass `ici_fsdp_parallelism=-1 ici_data_parallelism=1`, unless the state is sharded already.",
    ),
    Option(
        "numpyro",
        (MAPPED_AXIS,),
        "chunk",
        'Give `MCMC` the option `chain_method="sequential"`, or `Predictive` the option `parallel=False`.',
    ),
    Option(
        "diffrax",
        (SAVED_FOR_GRADIENT,),
        "checkpoint",
        "Give `diffeqsolve` `adjoint=diffrax.RecursiveCheckpointAdjoint(checkpoints=N)`, with a small N.",
    ),
    Option(
        "diffrax", (SCAN_OUTPUTS,), "keep-less", "Give `diffrax.SaveAt` fewer `ts`, or a `fn` that reduces."
    ),
)


def propose(case: Case) -> Iterator[Proposal]:
    packages = _packages(case)
    for option in OPTIONS:
        found = case.causes(*option.causes)
        if found and option.package in packages:
            yield advice(option.fix, *case.original(found[0].site.location), total(found), option.message)


def _packages(case: Case) -> set[str]:
    """Return the packages and folders whose code holds the peak or runs the program that does."""
    sites = [cause.site for cause in case.verdict.causes if case.is_worth_fixing(cause.nbytes)]
    sites += filter(None, [case.verdict.peak_site])
    paths = [site.library.file if site.library else site.path for site in sites]
    paths += case.command[2:3] if case.command[1:2] == ["-m"] else []
    return {part.lower() for path in paths for part in re.split(r"[/.]", path.removesuffix(".py"))[:-1]}
