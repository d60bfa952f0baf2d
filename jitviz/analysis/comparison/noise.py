"""Gradients that are 0 but for rounding, as that of a bias before a softmax or a norm is."""

import math
from collections.abc import Iterable

from jitviz.analysis.comparison.elements import gap_between
from jitviz.analysis.comparison.run import Run
from jitviz.dialects import op_info
from jitviz.ir import Value

# A sum is only noise within this many roundings of its terms, but at most this share of them.
_CANCELLED, _MOST_NOISE = 100, 0.05


def terms_of(run: Run, gradient: Value) -> Value | None:
    """The larger gradient that this one sums up, if it is such a sum.

    A product's operand says nothing of its size: `x.T @ g` is far below `x` wherever `g` is small.
    """
    total = run.root(_stored(run, gradient))
    node, operands = run.nodes[total.node], run.operands(total)
    if not operands or node.is_view:
        return None
    # A convolution's backward op gives its bias's gradient too, which is a plain sum.
    is_bias = len(node.outputs) > 1 and len(run.shapes[gradient]) == 1
    if op_info(node.op).category == "product" and not is_bias:
        return None
    terms = run.root(operands[0])
    return terms if run.nodes[terms.node].stage and terms.type.size > total.type.size else None


def _stored(run: Run, gradient: Value) -> Value:
    """A program's own `backward()` ends in a node that only puts the array in `.grad`."""
    operands = [] if run.nodes[gradient.node].writes else run.operands(gradient)
    same = (v for v in operands if v.buffer is gradient.buffer and v.type == gradient.type)
    return next(same, gradient)


def is_noise(norm: float, norm_of_terms: float, rounding: float) -> bool:
    return norm <= min(_CANCELLED * rounding, _MOST_NOISE) * norm_of_terms


def norms_of_terms(run: Run, gradients: Iterable[Value]) -> dict[Value, float]:
    """The L2 norm of what each gradient sums up, or 0. It takes one pass for all of them."""
    terms = {gradient: terms_of(run, gradient) for gradient in gradients}
    wanted = set(filter(None, terms.values()))
    norms: dict[Value | None, float] = {
        value: gap_between(data, data).size * math.sqrt(data.size)
        for value, data in (run.computed(wanted) if wanted else ())
    }
    return {gradient: norms.get(value, 0.0) for gradient, value in terms.items()}
