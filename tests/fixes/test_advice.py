"""The code that advice gives works as it is printed, and keeps less."""

import jax
import jax.numpy as jnp
import optax
from fixes.cases import assert_same, case_of, proposals, run, write

from jaxplace._model.causes import LOGITS, SAVED_FOR_GRADIENT


def test_the_chunked_loss_has_the_same_gradient_and_saves_no_logits(tmp_path):
    (proposal,) = proposals(case_of(write(tmp_path, "logits = head(hidden)  #1"), LOGITS), "chunk-loss")
    chunked_loss = run(f"import jax, optax\n{proposal.code}")["chunked_loss"]
    hidden = jnp.sin(jnp.arange(2 * 16 * 4.0)).reshape(2, 16, 4)
    labels = jnp.arange(2 * 16).reshape(2, 16)
    weight = jnp.cos(jnp.arange(4 * 50.0)).reshape(4, 50)

    def plain(weight):
        return optax.softmax_cross_entropy_with_integer_labels(hidden @ weight, labels).mean()

    def chunked(weight):
        return chunked_loss(lambda x: x @ weight, hidden, labels)

    def largest_saved(loss):
        return max(
            leaf.size for leaf in jax.tree.leaves(jax.eval_shape(lambda w: jax.vjp(loss, w)[1], weight))
        )

    assert_same(*(jax.jit(jax.value_and_grad(loss))(weight) for loss in (chunked, plain)))
    assert largest_saved(chunked) < 2 * 16 * 50 <= largest_saved(plain)


def test_a_librarys_own_option_is_named_only_for_its_programs(tmp_path):
    case = case_of(write(tmp_path, "train()  #1"), SAVED_FOR_GRADIENT)
    assert not any("remat_policy" in each.variants[0].message for each in proposals(case, "checkpoint"))
    case.command = ["python", "-m", "maxtext.trainers.pre_train.train"]
    assert any("remat_policy" in each.variants[0].message for each in proposals(case, "checkpoint"))
