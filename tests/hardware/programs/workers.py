"""Prints which backends a worker opens, without a scope and with one."""

import json
import multiprocessing

import jax.extend.backend
import jax.numpy as jnp

import jaxplace


def opens_accelerator():
    jnp.ones(2)
    return len(jax.extend.backend.backends()) > 1


def in_a_worker():
    with multiprocessing.get_context("spawn").Pool(1) as pool:
        return pool.apply(opens_accelerator)


if __name__ == "__main__":
    print(json.dumps({"plain": in_a_worker(), "in a scope": jaxplace.on("cpu")(in_a_worker)()}))
