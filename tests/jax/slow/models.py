"""A small Flax transformer, its training step, and its port to PyTorch."""

import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax

WIDTH, HEADS, WORDS, LENGTH = 16, 2, 20, 6
OPTIMISER = optax.adam(1e-2)


class Block(nn.Module):
    @nn.compact
    def __call__(self, x, mask):
        h = nn.LayerNorm(name="norm1")(x)
        x = x + nn.MultiHeadDotProductAttention(HEADS, name="attention")(h, mask=mask)
        h = nn.Dense(4 * WIDTH, name="up")(nn.LayerNorm(name="norm2")(x))
        return x + nn.Dense(WIDTH, name="down")(nn.gelu(h))


class Transformer(nn.Module):
    @nn.compact
    def __call__(self, ids):
        mask = nn.make_causal_mask(ids)
        x = nn.Embed(WORDS, WIDTH, name="embed")(ids)
        for _ in range(2):
            x = Block()(x, mask)
        return nn.Dense(WORDS, name="head")(nn.LayerNorm(name="norm")(x))


MODEL = Transformer()


def loss_of(variables, ids):
    logits = MODEL.apply(variables, ids)
    return optax.softmax_cross_entropy_with_integer_labels(logits, jnp.roll(ids, -1, 1)).mean()


@jax.jit
def train_step(variables, state, ids):
    loss, gradients = jax.value_and_grad(loss_of)(variables, ids)
    updates, state = OPTIMISER.update(gradients, state)
    return optax.apply_updates(variables, updates), state, loss


def sample(seed=0):
    """Weights from NumPy, since Flax's own initialisers take seconds to compile."""
    rng = np.random.default_rng(seed)
    ids = jnp.asarray(rng.integers(WORDS, size=(3, LENGTH)))
    shapes = jax.eval_shape(MODEL.init, jax.random.key(0), ids)
    return jax.tree.map(lambda s: jnp.asarray(rng.normal(0, 0.4, s.shape)), shapes), ids


def port(variables, approximate="tanh"):
    """The same model as a function of PyTorch's. Its default GELU is not Flax's."""
    import torch
    from torch.nn import functional

    weights = jax.tree.map(lambda w: torch.tensor(np.asarray(w)), variables["params"])

    def norm(w, x):
        return functional.layer_norm(x, (WIDTH,), w["scale"], w["bias"], 1e-6)

    def linear(w, x):
        kernel = w["kernel"].reshape(x.shape[-1], -1)
        return functional.linear(x, kernel.T, w["bias"].flatten())

    def attention(w, x):
        parts = (linear(w[name], x) for name in ("query", "key", "value"))
        heads = [part.unflatten(-1, (HEADS, -1)).transpose(1, 2) for part in parts]
        mixed = functional.scaled_dot_product_attention(*heads, is_causal=True)
        return linear(w["out"], mixed.transpose(1, 2).flatten(2))

    def block(w, x):
        x = x + attention(w["attention"], norm(w["norm1"], x))
        h = functional.gelu(linear(w["up"], norm(w["norm2"], x)), approximate=approximate)
        return x + linear(w["down"], h)

    def transformer(ids):
        x = functional.embedding(ids, weights["embed"]["embedding"])
        for index in range(2):
            x = block(weights[f"Block_{index}"], x)
        return linear(weights["head"], norm(weights["norm"], x))

    return transformer
