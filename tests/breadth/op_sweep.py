"""One op of PyTorch's OpInfo database through trace, replay, files and lowering, against eager.

An export takes most of a second, so all of an op's samples go into one traced function.
"""

import re
from contextlib import suppress
from dataclasses import dataclass, field

import torch
from torch.testing._internal.common_methods_invocations import op_db
from torch.testing._internal.opinfo.core import BinaryUfuncInfo, UnaryUfuncInfo
from torch.utils import _pytree as pytree

import jitviz as jv
from jitviz.lowering import Untranslatable
from jitviz.lowering.module import lowering_of
from jitviz.lowering.precision.verification import SourceFailed, verify

OPS = {op.full_name: op for op in op_db}
STAGES = ("trace", "replay", "files", "lowering")
SAMPLES = {torch.float32: 10, torch.int64: 3, torch.bool: 1}
MOST_ELEMENTS = 20_000
UNINITIALISED = re.compile(r"empty|resize_")
# An integer is a length or a number of steps to these.
COUNTING = re.compile(r"bincount|one_hot|polynomial|space")
# PyTorch's own answer is an accident of its kernel.
ATTENTION = "nn.functional.scaled_dot_product_attention"  # one kernel gives 0, and another NaN
UNDEFINED = [("mode", "NaN"), (ATTENTION, "NaN"), (ATTENTION, "infinity")]
# Under any dispatch mode PyTorch also computes the vectors, which changes the values' last bits.
SPECTRAL = re.compile(r"svdvals|eigvals|linalg\.(cond|norm|matrix_norm|matrix_rank)|norm\.nuc")
RANKING = ("sort", "argsort", "topk", "kthvalue", "median", "nanmedian", "mode")
# Their kernels are right to 1e-6, which is every digit in the negative tail.
APPROXIMATED = re.compile(r"gelu|silu|\.glu|tanhshrink")
# A kernel may skip a term whose weight is zero, or let it spread a NaN that it was given.
WEIGHING = re.compile(r"conv|interpolate|upsample|grid_sample|stft|fft")
SUMMING = re.compile(r"_norm|_mean|_backward|gelu|multi_dot")


def sprinkled(x, *numbers):
    flat = x.flatten().clone()
    for start, number in enumerate(numbers):
        flat[(1 + 3 * start) % max(len(flat), 1) :: 11] = number
    return flat.view(x.shape)


FLOATS = {
    "NaN": lambda x: sprinkled(x, torch.nan),
    "infinity": lambda x: sprinkled(x, torch.inf, -torch.inf),
    "tails": lambda x: x * 8,
    "large": lambda x: x * 1e10,
    "tiny": lambda x: x * 1e-9,
    "whole": lambda x: x.round(),
}
ELEMENTWISE_FLOATS = {"huge": lambda x: x * 1e30, "minute": lambda x: x * 1e-30}
INTEGERS = {"wide integers": lambda x: x * (2**54 + 2**31) + x.flip(list(range(x.dim())))}


@dataclass
class Case:
    """One sample. `leaves` are its arguments, flattened."""

    op: object
    name: str
    leaves: list
    spec: object

    @property
    def tensors(self):
        return [leaf for leaf in self.leaves if isinstance(leaf, torch.Tensor)]

    @property
    def is_elementwise(self):
        return isinstance(self.op, UnaryUfuncInfo | BinaryUfuncInfo)

    def arguments(self, tensors):
        given = iter(tensors)
        leaves = [next(given) if isinstance(leaf, torch.Tensor) else leaf for leaf in self.leaves]
        return pytree.tree_unflatten(leaves, self.spec)

    def __call__(self, tensors):
        first, args, kwargs = self.arguments(tensors)
        # Some entries wrap their op to seed it, which is no part of the op.
        return self.op.op(first, *args, **kwargs)

    def inputs(self, kind=None):
        """Fresh copies, with the values of this kind."""
        changes = FLOATS | (ELEMENTWISE_FLOATS if self.is_elementwise else {})
        made = [copy_of(tensor) for tensor in self.tensors]
        counts = COUNTING.search(self.op.name)
        for position, tensor in enumerate(made):
            if tensor.layout is not torch.strided or 0 in tensor.stride():
                continue
            if position and "grid_sample" in self.op.name and kind in ("NaN", "infinity", "large"):
                continue  # what such a coordinate means differs among PyTorch's own kernels
            if kind in changes and tensor.is_floating_point():
                # In turn, so that NaN also meets a number.
                tensor.copy_(
                    changes[kind](tensor.flatten().roll(position)).roll(-position).view_as(tensor)
                )
            elif kind in INTEGERS and tensor.dtype is torch.int64 and not (position or counts):
                tensor.copy_(INTEGERS[kind](tensor))
        return made

    def __str__(self):
        brief = [f"{x.dtype}{list(x.shape)}" if torch.is_tensor(x) else x for x in self.leaves]
        return str(pytree.tree_unflatten(brief, self.spec)).replace("torch.", "")


def copy_of(tensor):
    if tensor.layout is not torch.strided:
        return tensor.clone()
    storage = tensor.untyped_storage().clone()
    return tensor.new_empty(0).set_(storage, tensor.storage_offset(), tensor.shape, tensor.stride())


def cases_of(op):
    cases = []
    for dtype, count in SAMPLES.items():
        if not op.supports_dtype(dtype, "cpu"):
            continue
        torch.default_generator.manual_seed(0)
        found = []
        for sample in op.sample_inputs_func(op, "cpu", dtype, False):
            whole = (sample.input, sample.args, sample.kwargs)
            case = Case(op, "", *pytree.tree_flatten(whole, lambda x: isinstance(x, torch.Size)))
            is_steady = sample.kwargs.get("driver") != "gelsy"  # two eager calls of it differ
            if is_steady and sum(tensor.numel() for tensor in case.tensors) <= MOST_ELEMENTS:
                found.append(case)
        order = torch.randperm(len(found), generator=torch.Generator().manual_seed(0))
        cases += [found[at] for at in sorted(order[:count]) if eager(found[at]) is not None]
    for index, case in enumerate(cases):
        case.name = f"case{index}"
    return cases


def eager(case, kind=None):
    """The result and the arguments afterwards, or None if PyTorch refuses these values."""
    inputs = case.inputs(kind)
    torch.default_generator.manual_seed(1)
    try:
        return case(inputs), inputs
    except Exception:
        return None


def together(cases):
    def program(inputs):
        results = []
        for case, tensors in zip(cases, inputs, strict=True):
            with jv.scope(case.name):
                results.append(case(tensors))
        return results

    return program


def difference(found, wanted, case, *, exact):
    """What differs, in words, or None."""
    found, wanted = pytree.tree_leaves(found), pytree.tree_leaves(wanted)
    if len(found) != len(wanted):
        return f"{len(found)} results for {len(wanted)}"
    may_round = not exact or SPECTRAL.search(case.op.full_name)
    for position, (a, b) in enumerate(zip(found, wanted, strict=True)):
        if not torch.is_tensor(b):
            if a != b and (a == a or b == b) and (exact or abs(a - b) > 1e-5 * abs(b)):
                return f"{a} for {b}"
        elif (a.dtype, a.shape) != (b.dtype, b.shape):
            return f"{a.dtype}{list(a.shape)} for {b.dtype}{list(b.shape)}"
        elif not UNINITIALISED.search(case.op.name):
            a, b = (x.detach().to_dense().resolve_conj().flatten() for x in (a, b))
            if b.is_complex():
                a, b = (torch.view_as_real(x).flatten() for x in (a, b))
            wrong = (a != b) & ((a == a) | (b == b))
            if may_round and b.is_floating_point() and wrong.any():
                wrong &= ~is_near(a, b, case, is_poisoned=not all(map(is_finite, wanted)))
            elif not exact and wrong.any() and breaks_ties(found, wanted, position, case):
                continue
            if wrong.any():
                return f"{a[wrong][:3].tolist()} for {b[wrong][:3].tolist()}"
    return None


def is_finite(leaf):
    return not torch.is_tensor(leaf) or bool(leaf.to_dense().isfinite().all())


def is_near(a, b, case, is_poisoned):
    """An elementwise op must get each element right, and others may round at their largest."""
    tolerance = max(1e-3, 4 * torch.finfo(b.dtype).eps)
    a, b = a.double(), b.double()
    scale = 0 if case.is_elementwise else b.nan_to_num(0, 0, 0).abs().max() / 10
    floor = 1e-6 if APPROXIMATED.search(case.op.name) else 1e-37
    # Whether an infinity survives a sum or turns into NaN depends on the order of its terms.
    both_broken = ~a.isfinite() & ~b.isfinite() & (a != -b)
    is_close = b.isfinite() & ((a - b).abs() <= tolerance * (b.abs() + scale) + floor)
    if is_poisoned and WEIGHING.search(case.op.name):
        return is_close | ~a.isfinite() | ~b.isfinite() & ~a.isfinite().all()
    return is_close | both_broken if SUMMING.search(case.op.name) else is_close


def breaks_ties(found, wanted, position, case):
    """Whether other indices pick the same values, where PyTorch leaves that choice open."""
    if case.op.name not in RANKING or case.arguments(case.tensors)[2].get("stable"):
        return False
    ranked = torch.atleast_1d(wanted[position + 1])
    for axis in range(ranked.dim()):
        shape = [*ranked.shape[:axis], -1, *ranked.shape[axis + 1 :]]
        with suppress(RuntimeError):
            a, b = (ranked.gather(axis, side[position].reshape(shape)) for side in (found, wanted))
            if ((a == b) | (a != a) & (b != b)).all():
                return True
    return False


@dataclass
class Outcome:
    """What became of one op in one stage."""

    right: int = 0  # an op on no elements proves little, and does not count
    refused: list = field(default_factory=list)
    wrong: list = field(default_factory=list)

    @property
    def verdict(self):
        return "wrong" if self.wrong else "right" if self.right else "refused"

    def hold(self, function, cases, kind=None, *, exact=True):
        """Call what stands for `together(cases)`, and say whether it gives the same."""
        wrong_before = len(self.wrong)
        kinds = [kind if kind is None or eager(case, kind) else None for case in cases]
        results = []
        for call in (together(cases), function):
            inputs = [case.inputs(own) for case, own in zip(cases, kinds, strict=True)]
            torch.default_generator.manual_seed(1)
            try:
                results.append(zip(call(inputs), inputs, strict=True))
            except (jv.ReplayError, jv.BackendError) as error:
                self.refused.append(f"{kind or 'ordinary'}: {str(error).splitlines()[0]}")
                return False
            except Exception as error:
                self.wrong.append(f"{kind or 'ordinary'}: raised {error!r}")
                return False
        for case, wanted, found in zip(cases, *results, strict=True):
            if text := difference(found, wanted, case, exact=exact):
                self.wrong.append(f"{kind or 'ordinary'}: {text} in {case}")
            else:
                self.right += any(map(torch.numel, case.tensors)) or not case.tensors
        return len(self.wrong) == wrong_before


def traced(cases, kind=None):
    torch.default_generator.manual_seed(1)
    return jv.trace(together(cases), ([case.inputs(kind) for case in cases],))


def lowered(cases, outcome):
    """The lowered module, and the cases that are left in it."""
    while cases:
        try:
            return jv.lower(traced(cases), threads=1), cases
        except (jv.LoweringError, jv.ReplayError) as error:
            reasons = re.findall(r"^(\S+) in (case\d+)\S*: (.*)", str(error), re.MULTILINE)
            outcome.refused += sorted({f"{op}: {why}" for op, _, why in reasons}) or [str(error)]
            left = [case for case in cases if case.name not in {name for _, name, _ in reasons}]
            cases = left if len(left) < len(cases) else []
    return None, []


def false_alarms(low, cases, kind):
    """What the check in `jv.lower` would have refused, had these values been the traced ones."""
    if kind in ("NaN", "infinity") and re.search(r"stft|fft", cases[0].op.name):
        return []  # PyTorch keeps some imaginary parts zero there and ONNX doesn't: a fair refusal
    method = lowering_of(low).method()
    inputs = [case.inputs(kind if eager(case, kind) else None) for case in cases]
    try:
        verify(method.source.program, method.executable, method.source.bind((inputs,), {})[0])
    except SourceFailed:
        return []
    except Untranslatable as error:
        return [f"{kind}: a right lowering is refused: {error}"]
    return []


def sweep(name, folder):
    """Each stage's outcome. All but the first are traced on ordinary values only."""
    cases = cases_of(OPS[name])
    outcomes = {stage: Outcome() for stage in STAGES}
    if not cases:
        return {}
    kinds = [None, *FLOATS, *INTEGERS, *(ELEMENTWISE_FLOATS if cases[0].is_elementwise else ())]
    if name in ("linalg.eig", "linalg.eigvals"):  # PyTorch itself can crash on these values
        kinds = [kind for kind in kinds if kind not in ("NaN", "infinity")]
    # On the other path, a decomposition of infinities does not converge.
    few = kinds[: 1 if SPECTRAL.search(name) else 3]
    for kind in few:
        outcomes["trace"].hold(
            lambda inputs: jv.trace(together(cases), (inputs,)).result, cases, kind
        )
    trace = traced(cases)
    trace.graph.verify()
    for kind in kinds:
        outcomes["replay"].hold(trace, cases, kind)
    try:
        trace.save(folder / "op.jvt")
        loaded = jv.load(folder / "op.jvt")
    except jv.JitvizError as error:
        outcomes["files"].refused.append(str(error))
    else:
        for kind in few:
            outcomes["files"].hold(loaded, cases, kind)
    low, left = lowered(cases, outcomes["lowering"])
    for kind in [kind for kind in kinds if left and (name, kind) not in UNDEFINED]:
        if outcomes["lowering"].hold(low, left, kind, exact=False) and kind:
            outcomes["lowering"].wrong += false_alarms(low, left, kind)
    return outcomes
