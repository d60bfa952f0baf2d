"""What is known of an op from its name alone, so also where its library is not installed."""

import json
import re
from collections.abc import Mapping
from functools import cached_property
from pathlib import Path
from typing import ClassVar

from jitviz.dialects.cost import count_flops
from jitviz.dialects.flow import Flow
from jitviz.ir import Node, Value

_VOCABULARY = json.loads(Path(__file__).with_name("vocabulary.json").read_bytes())
_PLAIN_COPIES = frozenset(" ".join(_VOCABULARY["plumbing"]).split())
_QUANTISED = re.compile(r"[Qq]uantize|QLinear|QGemm|(MatMul|Conv)Integer|NBits")


def named(*stems: str) -> cached_property[bool]:
    """A fact that holds of the ops with these stems. With none given, it holds of no op."""
    return cached_property(lambda info: info.stem in stems)


def starting(*prefixes: str) -> cached_property[bool]:
    """A fact that holds of the ops whose full names start so."""
    return cached_property(lambda info: info.op.startswith(prefixes))


class OpInfo:
    """The facts of one op. Libraries mostly agree on names, so each fact has a default by name.

    A library subclasses this to say more. What one call wrote, or gave a view of, was observed
    and is on its node. Facts that need the library itself are asked of its `Dialect`.
    """

    # The tables, by op, behind the attributes of the same names.
    READINGS: ClassVar[Mapping[str, str]] = {}
    INITIALISED: ClassVar[Mapping[str, str]] = {}
    COPYING: ClassVar[Mapping[str, str]] = {}
    REFUSALS: ClassVar[Mapping[str, tuple[str, str]]] = {}

    # Memory
    is_uninitialised = named("empty", "empty_like")
    rearranges = named()  # its output has the elements of its first operand, if it has as many
    stands_for_operand = named()  # it is no view, and yet its output is drawn as that weight
    may_be_skipped = named()  # it changes nothing where its result has its operand's shape
    may_alias = named()  # the operand's strides decide whether it gives a view or a copy
    addresses_storage = named()  # it can read the memory around its operand
    overwrites = named("copy", "copyto", "fill", "zero")  # it does not read what it writes
    has_workspace = named()  # inside, it may make arrays as large as its largest operand
    # State that no operand shows
    is_random = named()  # it may read or move a generator; `Dialect.draws` tells for one call
    is_kept = named()  # a trace keeps its outputs, since it could not draw them again
    has_hidden_state = named()  # so two tasks must run it in the traced order
    handles_random_state = named()  # it saves, checks or restores a global generator's
    reads_grad = named()
    saves_output = named()  # autograd runs it to keep an output for the backward pass
    # Guards
    reads_types_only = named()  # shapes and dtypes settle its answer
    # What becomes of infinities
    mixes = named(
        *("average", "bmm", "convolution", "cumsum", "dot", "einsum", "matmul", "mean", "mm", "mv"),
        *("mse_loss", "nll_loss2d_forward", "nll_loss_forward", "norm", "prod", "sum"),
        *("tensordot", "neg", "negative"),
    )
    scales = named("mul", "multiply", "div", "divide", "exp", "pow", "power")
    negates = named("neg", "negative", "sub", "subtract")
    discards = named("where", "nan_to_num", "masked_fill", "select")
    # Control flow
    lowers_with_bodies = named()  # a back end takes it whole
    # Quantisation
    requantises = named("quantizelinear", "dequantizelinear")  # it changes only the number format
    dequantises = named()
    is_quantised = cached_property(lambda info: bool(_QUANTISED.search(info.op)))
    # Attention
    attends = named()  # it is fused, and `Dialect.attention` gives its weights
    is_softmax = named("softmax", "safe_softmax", "masked_softmax")
    # The steps of a softmax that is written out
    exponentiates = named("exp")
    sums = named("sum", "reducesum")
    divides = named("div", "divide", "true_divide", "truediv", "itruediv")
    # Why two steps of a loop differ
    joins = named("cat", "concat", "concatenate", "vstack", "append")
    slices = named("slice", "getitem", "setitem")
    converts = named("to", "to_copy", "astype")
    reshapes = named("reshape", "broadcast_to")
    is_sized_by_number = named()
    is_optional = named()  # a call may skip it, as `x.float()` and a dropout in eval mode do
    accumulates = named()  # autograd adds to an existing gradient with it

    def __init__(self, op: str) -> None:
        self.op = op
        parts = op.split(".")
        self.family = op  # without an overload's name: `aten.add` for `aten.add.Tensor`
        self.stem = parts[1].strip("_").lower() if parts[1:] else op  # `add` in every library
        name = ".".join(part for part in parts[1:] if part not in ("ndarray", "default"))
        self.title = re.sub(r"^__(\w+)__$", r"\1", name) or op  # for a box in a drawing
        self.reading = self.READINGS.get(op)  # how a lowered module checks it as a guard
        self.refusal = self.REFUSALS.get(op)  # for a guard on hidden state: the cause, and the mend
        self.initialised = self.INITIALISED.get(op)  # the same op, but filling with zeros
        self.copying = self.COPYING.get(op)  # the same op, but for any strides

    @property
    def is_array_op(self) -> bool:
        """Whether a file may run it. `Dialect.function` still has the last word."""
        return True

    @cached_property
    def category(self) -> str:
        """The colour of its box: "product", "attention", "norm", "shape" and so on."""
        name = re.sub("_|backward(_data)?", "", self.title.rpartition(".")[2].lower())
        patterns = _VOCABULARY["categories"]
        return next((kind for kind, pattern in patterns if re.search(pattern, name)), "arithmetic")

    @property
    def is_plumbing(self) -> bool:
        """Whether it is a view, copy or cast, which a drawing may show as a plain wire."""
        return self.title.lower().replace("_", "") in _PLAIN_COPIES

    def flops(self, node: Node) -> int:
        """About how many arithmetic operations one call does. Moving data counts as none."""
        return count_flops(self.stem, node)

    def flow(self, node: Node) -> Flow | None:
        """How this call runs its subgraphs, if that is known. Ask through `dialects.flow_of`."""
        return None

    def is_opaque(self, output: Value) -> bool:
        """Whether only the op's own backward kernel can read this output. It may be unfilled."""
        return False

    def is_log_sum(self, output: Value) -> bool:
        """Whether this is a fused attention's log-sum-exp, where infinity only marks a gap."""
        return False

    def names(self, node: Node) -> list[str]:
        """What the file that this call was read from calls it, and then its outputs."""
        return []

    def place(self, node: Node) -> str:
        """A line that finds this call in the file that it was read from, for a message."""
        return ""

    def gives_offset(self, node: Node) -> bool:
        """Whether this call names a place in its operand's storage, counted from the start."""
        return False
