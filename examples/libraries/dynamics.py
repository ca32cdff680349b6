"""A Lennard-Jones liquid in JAX MD, with a neighbour list that is allocated again when it overflows."""

import argparse

import jax
import jax.numpy as jnp
from jax_md import energy, quantity, simulate, space

parser = argparse.ArgumentParser()
parser.add_argument("--side", type=int, default=40, help="particles along each edge of the box")
parser.add_argument("--no-reallocation", action="store_true", help="fail if the list overflows")
args = parser.parse_args()

SPACING = 1.1
box = args.side * SPACING
positions = SPACING * (jnp.indices((args.side,) * 3, jnp.float32).reshape(3, -1).T + 0.5)

displacement, shift = space.periodic(box)
neighbor_fn, energy_fn = energy.lennard_jones_neighbor_list(displacement, box)
init, apply = simulate.nvt_nose_hoover(energy_fn, shift, dt=1e-3, kT=1.0)

neighbors = neighbor_fn.allocate(positions)
state = init(jax.random.key(0), positions, neighbor=neighbors)
print("Neighbours", neighbors.idx.shape)


@jax.jit
def advance(state, neighbors):
    def step(_, carry):
        state, neighbors = carry
        neighbors = neighbors.update(state.position)
        return apply(state, neighbor=neighbors), neighbors

    return jax.lax.fori_loop(0, 100, step, (state, neighbors))


done = 0
while done < 1000:
    new_state, neighbors = advance(state, neighbors)
    if args.no_reallocation:
        assert not neighbors.did_buffer_overflow
    elif neighbors.did_buffer_overflow:
        neighbors = neighbor_fn.allocate(state.position)
        continue
    state = new_state
    done += 1
print("Temperature", quantity.temperature(momentum=state.momentum, mass=state.mass))
