"""A lazy float32 transformer block on ONNX Runtime, against eager NumPy."""

import time
from functools import partial
from typing import Any

import numpy as np

import jitviz as jv
from benchmarks.measure import best_times, report


def weights(width: int) -> list[np.ndarray]:
    random = np.random.default_rng(0)
    shapes = [(width, 3 * width), (width, width), (width, 4 * width), (4 * width, width)]
    return [random.normal(0, shape[0] ** -0.5, shape).astype(np.float32) for shape in shapes]


def normalise(x: Any) -> Any:
    centred = x - x.mean(-1, keepdims=True)
    return centred / np.sqrt((centred * centred).mean(-1, keepdims=True) + 1e-5)


def softmax(x: Any) -> Any:
    scores = np.exp(x - x.max(-1, keepdims=True))
    scores /= scores.sum(-1, keepdims=True)
    return scores


def gelu(x: Any) -> Any:
    # Not `x**3`, which NumPy computes far more slowly.
    return 0.5 * x * (1 + np.tanh(0.7978846 * (x + 0.044715 * x * x * x)))


def block(x: Any, qkv: Any, out: Any, up: Any, down: Any, heads: int) -> Any:
    tokens, width = x.shape
    parts = np.split(normalise(x) @ qkv, 3, axis=-1)
    query, key, value = (part.reshape(tokens, heads, -1).transpose(1, 0, 2) for part in parts)
    attention = softmax(query @ key.transpose(0, 2, 1) * (width // heads) ** -0.5)
    x = x + (attention @ value).transpose(1, 0, 2).reshape(tokens, width) @ out
    return x + gelu(normalise(x) @ up) @ down


def steps(arrays: list[Any], heads: int) -> None:
    for _ in range(5):
        result = block(*arrays, heads=heads)
        jv.mark_step()
        del result


def main() -> None:
    jv.lazy.set_backend("onnxruntime")
    for tokens, width, heads in ((128, 256, 4), (512, 256, 8), (128, 768, 12)):
        x = np.random.default_rng(1).normal(size=(tokens, width)).astype(np.float32)
        eager = [x, *weights(width)]
        lazy = [jv.lazy.array(array) for array in eager]
        np.testing.assert_allclose(block(*lazy, heads=heads), block(*eager, heads=heads), atol=1e-4)
        runs = {"eager": partial(steps, eager, heads), "lazy": partial(steps, lazy, heads)}
        # Both use every core, unless OMP_NUM_THREADS limits them.
        times = best_times(runs, rounds=15, clock=time.perf_counter)
        what = f"Lazy block on ONNX Runtime against eager: {tokens} tokens, width {width}"
        report(what, times["lazy"] / times["eager"], at_most=1)


if __name__ == "__main__":
    main()
