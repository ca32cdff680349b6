"""Swings many pendulums, in steps that each take less time than their launch."""

import sys

import jax
import jax.numpy as jnp

TICKS, COUNT = (100, 2**8) if "tiny" in sys.argv else (2000, 2**18)


@jax.jit
def swing(state):
    def tick(state, _):
        angle, speed = state
        speed -= 0.01 * jnp.sin(angle)
        return (angle + 0.01 * speed, speed), None

    return jax.lax.scan(tick, state, length=TICKS)[0]


state = jnp.linspace(0, 1, COUNT), jnp.zeros(COUNT)
for _ in range(200):
    state = swing(state)
print(float(state[0].mean()))
