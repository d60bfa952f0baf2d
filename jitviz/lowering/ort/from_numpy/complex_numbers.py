"""Complex arrays inside a model, each as two real ones, since ONNX Runtime has no others."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial, reduce
from typing import Any

import numpy as np

from jitviz.ir import map_leaves
from jitviz.lowering.ort.from_numpy.emitter import RULES, Emitter, Operand, Tensor, integers, known
from jitviz.lowering.ort.from_numpy.indexing import sliced

# By op: the positions of the arguments that it is linear in, with real coefficients.
_LINEAR = {
    **dict.fromkeys(("numpy.add", "numpy.subtract"), (0, 1)),
    **dict.fromkeys(("numpy.negative", "numpy.sum", "numpy.mean", "numpy.cumsum"), (0,)),
    **dict.fromkeys(("numpy.reshape", "numpy.transpose", "numpy.broadcast_to"), (0,)),
    **dict.fromkeys(("numpy.getitem", "numpy.concatenate", "numpy.ndarray.astype"), (0,)),
    **dict.fromkeys(("numpy.diagonal", "numpy.fft.fftshift", "numpy.fft.ifftshift"), (0,)),
    **dict.fromkeys(("pure.setitem", "pure.add.at"), (0, 2)),
    "numpy.where": (1, 2),
}
_LARGEST_POWER = 16


@dataclass(eq=False, kw_only=True)
class Complex(Tensor):
    real: Tensor
    imag: Tensor


Translate = Callable[[str, Tensor, tuple[Any, ...], dict[str, Any]], Tensor]


def parts_of(tensor: Tensor) -> list[Tensor]:
    return [tensor.real, tensor.imag] if isinstance(tensor, Complex) else [tensor]


def _joined(real: Tensor, imag: Tensor) -> Complex:
    return Complex(np.result_type(real.dtype, np.complex64), real.shape, real=real, imag=imag)


def _part(name: str, item: Any) -> Any:
    if isinstance(item, Complex) or not isinstance(item, Tensor):
        return getattr(item, name)
    if item.array is not None:
        return known(getattr(item.array, name))
    if name == "real":
        return item
    return known(np.zeros([1 if n is None else n for n in item.shape], item.dtype))


class ComplexRules:
    """`translate` does an op on real arrays."""

    def __init__(self, emitter: Emitter, translate: Translate, out: Tensor) -> None:
        self._emitter, self._translate, self._out = emitter, translate, out
        self._dtype = np.zeros((), out.dtype).real.dtype
        self._part_type = Tensor(self._dtype, out.shape)

    def apply(self, op: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        if op in _LINEAR and self._out.dtype.kind == "c":
            halves = []
            for part in (partial(_part, "real"), partial(_part, "imag")):
                own = [map_leaves(x, part) if at in _LINEAR[op] else x for at, x in enumerate(args)]
                halves.append(self._translate(op, self._part_type, tuple(own), kwargs))
            return _joined(*halves)
        name = op.removeprefix("numpy.").removeprefix("fft.")
        if name in ("fft", "ifft", "rfft", "irfft"):
            return self._fourier(name, *args, **kwargs)
        if name not in _NONLINEAR or kwargs:
            raise NotImplementedError("it cannot be translated for complex numbers")
        return _NONLINEAR[name](self, *args)

    def _do(self, op: str, *items: Operand) -> Tensor:
        if op == "MatMul":
            return RULES["numpy.matmul"](self._emitter, self._part_type, *items)
        return self._emitter.apply(op, self._dtype, *items)

    def product(self, a: Operand, b: Operand, op: str = "Mul") -> Complex:
        (p, q), (r, s) = ((_part("real", x), _part("imag", x)) for x in (a, b))
        real = self._do("Sub", self._do(op, p, r), self._do(op, q, s))
        return _joined(real, self._do("Add", self._do(op, p, s), self._do(op, q, r)))

    def conjugate(self, z: Operand) -> Complex:
        real = self._emitter.cast(_part("real", z), self._dtype)
        return _joined(real, self._do("Neg", _part("imag", z)))

    def _scaled(self, op: str, z: Complex, by: Operand) -> Complex:
        return _joined(self._do(op, z.real, by), self._do(op, z.imag, by))

    def quotient(self, a: Operand, b: Operand) -> Complex:
        """The divisor is scaled to about 1 first, since its square may overflow or vanish."""
        b = self.conjugate(b)
        size = self._do("Max", self._do("Abs", b.real), self._do("Abs", b.imag))
        unit = self._scaled("Div", b, size)
        squares = (self._do("Mul", part, part) for part in (unit.real, unit.imag))
        scaled = self._scaled("Div", self.product(a, unit), self._do("Add", *squares))
        return self._scaled("Div", scaled, size)

    def exp(self, z: Complex) -> Complex:
        turn = _joined(self._do("Cos", z.imag), self._do("Sin", z.imag))
        return self._scaled("Mul", turn, self._do("Exp", z.real))

    def power(self, z: Tensor, exponent: object) -> Tensor:
        if not isinstance(exponent, int | float) or exponent not in range(1, _LARGEST_POWER + 1):
            raise NotImplementedError("only small whole powers of complex numbers are translated")
        return reduce(self.product, [z] * int(exponent))

    def _fourier(
        self, name: str, a: Tensor, n: int | None = None, axis: int = -1, norm: str | None = None
    ) -> Tensor:
        emitter, inverse, axis = self._emitter, name.startswith("i"), axis % a.ndim
        length = (n or a.shape[axis]) if name == "rfft" else self._out.shape[axis]
        count = length // 2 + 1 if name == "irfft" else length
        parts = [emitter.cast(_part(part, a), self._dtype) for part in ("real", "imag")]
        parts = [self._resized(part, axis, count) for part in parts]
        power = {"ortho": 0.5, "forward": 1.0}.get(norm or "", 0.0)
        scale = float(length) ** (power if inverse else -power)
        if name == "irfft":  # each frequency stands for its mirror image too, unless it is its own
            scale = scale * np.where(2 * np.arange(count) % length == 0, 1, 2)
            scale = scale.reshape((-1,) + (1,) * (a.ndim - 1 - axis))
        if name == "irfft" or scale != 1:
            parts = [self._resized(self._do("Mul", part, scale), axis, length) for part in parts]
        # `DFT` wants a batch axis first, and the two parts last.
        shape = (1, *parts[0].shape, 1)
        pairs = emitter.concatenate([emitter.reshape(part, shape) for part in parts], a.ndim + 1)
        operands = [pairs, integers(length), integers(axis + 1)]
        pairs = emitter.node("DFT", operands, pairs.shape, inverse=int(inverse))
        index, getitem = (0, *map(slice, self._out.shape)), RULES["numpy.getitem"]
        real, imag = (getitem(emitter, self._part_type, pairs, (*index, at)) for at in (0, 1))
        return real if name == "irfft" else _joined(real, imag)

    def _resized(self, x: Tensor, axis: int, length: int) -> Tensor:
        if length <= x.shape[axis]:
            return sliced(self._emitter, x, {axis: range(length)})
        zeros = known(np.zeros(x.shape_with(axis, length - x.shape[axis]), x.dtype))
        return self._emitter.concatenate([x, zeros], axis)


_NONLINEAR: dict[str, Callable[..., Tensor]] = {
    "real": lambda rules, z: z.real,
    "imag": lambda rules, z: z.imag,
    "multiply": ComplexRules.product,
    "matmul": partial(ComplexRules.product, op="MatMul"),
    "divide": ComplexRules.quotient,
    "conjugate": ComplexRules.conjugate,
    "exp": ComplexRules.exp,
    "power": ComplexRules.power,
}
