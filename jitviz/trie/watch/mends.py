"""The usual mend for a divergence, by its cause and the ops on either side."""

from jitviz.trie.op import TrieOp
from jitviz.trie.watch import differences as causes
from jitviz.trie.watch.branches import runs_in
from jitviz.trie.watch.differences import Difference

STATIC_CACHE = (
    "Use a static cache: allocate it once at full length and write into it "
    "(StaticCache in transformers)."
)
MASK = "Keep the full shape and mask with where(), or pad to a fixed size."
PAD_SIZE = "This number sets a shape. Pad to a few fixed sizes, or index with a tensor."
WARM_UP = "No mend is needed if this is warm-up: an optimiser builds its state at first."

_BY_CAUSE = {
    causes.SHAPE: "Pad to a few fixed shapes. If this is the last batch, pad it or drop it "
    "(drop_last=True).",
    causes.DTYPE: "Convert the input to one dtype before the step.",
    causes.DEVICE: "Move the input to one device before the step.",
    causes.SCALAR: "Keep the number in a tensor: a tensor learning rate, position or index.",
    causes.CONTROL_FLOW: "Run the same ops in every step: compute both outcomes and choose with "
    "where(), or move the rare work out of the step.",
    causes.RECOMPILE: "The compiled function ran other code. recompiles() has the reason.",
    causes.EVICTED: "Raise the trie's limit.",
}
_SLICES = ("aten.slice.", "aten.select.", "aten.narrow.", "numpy.getitem", "numpy.setitem")
_CONVERSIONS = ("aten._to_copy.", "aten.to.", "numpy.astype", "numpy.ndarray.astype")


def mend_for(found: Difference, sides: list[TrieOp]) -> str:
    """`sides` has the op that each way takes; just one, if the other way ends."""
    if found.cause == causes.CONTROL_FLOW:
        return _for_control_flow(found, sides) or _BY_CAUSE[found.cause]
    if found.cause == causes.SCALAR and sides[0].op.startswith(_SLICES):
        return "Index with a tensor, or slice before the step, as w.each(x.split(size)) does."
    if found.cause == causes.SCALAR and found.now.lstrip("[").startswith(("True", "False")):
        return "Keep modes the same in every step: train() or eval(), and requires_grad."
    return _BY_CAUSE[found.cause]


def _for_control_flow(found: Difference, sides: list[TrieOp]) -> str | None:
    in_optimiser = [runs_in(op, "optim") for op in sides]
    if len(sides) == 2 and all(in_optimiser):
        return WARM_UP
    if any(in_optimiser):
        return "The optimiser runs in some steps only. Let it end each: jv.watch(step=optimizer)."
    if found.what == causes.INPUT_COUNT:
        return "Keep the list at one length, or write into an array of a fixed size."
    adds = [op.op == "aten.add_.Tensor" for op in sides]
    if sum(adds) == 1 and len(sides) == 2 and all(runs_in(op, "autograd") for op in sides):
        return (
            "Gradients are new in one step, and added to in the other. "
            "Call zero_grad(set_to_none=False) to keep them in every step."
        )
    if sum(op.op.startswith(_CONVERSIONS) for op in sides) == 1:
        return (
            "Only some steps convert an array here. Give every step the same dtype and device, "
            "and the same autocast."
        )
    return None
