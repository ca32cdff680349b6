"""A scalar recurrence of ten million trips, which a GPU runs over a thousand times slower than a CPU.

Cause: each trip of the scan launches kernels that do almost nothing (reported: 81.6 s on a T4, 0.06 s on a CPU).
Fix that works: run this one function on the CPU, by committing its argument there. `unroll=` helps in part.
"""

import jax
import jax.numpy as jnp

TRIPS = 10_000_000


@jax.jit
def orbit(start):
    def advance(population, _):
        population = 4.0 * population * (1.0 - population)
        return population, population

    return jax.lax.scan(advance, start, length=TRIPS)[1]


for step in range(3):
    path = orbit(jnp.float32(0.1 + 0.01 * step)).block_until_ready()
