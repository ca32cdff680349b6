"""Diffrax: whole solves, a solver stepped by hand, and a neural ODE trained with Equinox."""

import diffrax
import equinox as eqx
import jax
import jax.numpy as jnp
import optax

decay = diffrax.ODETerm(lambda t, y, rate: -rate * y)
solver, start = diffrax.Tsit5(), jnp.ones(2)


def solve(term, args, **options):
    solution = diffrax.diffeqsolve(term, solver, 0, 1, 0.1, start, args, **options)  # finding: sync-in-loop
    return solution.ys


ends = [solve(decay, rate) for rate in jnp.linspace(0.5, 2, 20)]
shown = solve(decay, 1.0, progress_meter=diffrax.TqdmProgressMeter(refresh_steps=1))
print("result", jnp.stack(ends).sum(), shown)

y, state = start, diffrax.Euler().init(decay, 0.0, 0.05, start, 1.0)
for index in range(20):
    y, _, _, state, _ = diffrax.Euler().step(decay, index / 20, (index + 1) / 20, y, 1.0, state, False)
    print("result", y)  # finding: sync-in-loop

field = eqx.nn.MLP(2, 2, 8, 1, key=jax.random.key(0))
optimizer = optax.adam(1e-2)
moments = optimizer.init(eqx.filter(field, eqx.is_array))


@eqx.filter_jit
def step(field, moments):
    term = diffrax.ODETerm(lambda t, y, field: field(y))
    loss, gradients = eqx.filter_value_and_grad(lambda field: (solve(term, field) ** 2).sum())(field)
    updates, moments = optimizer.update(gradients, moments)
    return eqx.apply_updates(field, updates), moments, loss


for _ in range(30):
    field, moments, loss = step(field, moments)  # finding: sync-in-loop
arrays, rest = eqx.partition(field, eqx.is_array)
jitted = jax.jit(lambda arrays, moments: eqx.filter(step(eqx.combine(arrays, rest), moments), eqx.is_array))
for _ in range(30):
    arrays, moments, loss = jitted(arrays, moments)
print("result", loss)
