"""Complex arrays inside a model, each as two real ones, since ONNX Runtime has no others."""

from collections.abc import Callable
from dataclasses import dataclass
from functools import partial
from typing import Any

import numpy as np

from jitviz.ir import map_leaves
from jitviz.lowering.numpy_onnx.emitter import RULES, Emitter, Shape, Tensor, integers, known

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


def _real_dtype(dtype: np.dtype) -> np.dtype:
    return np.zeros((), dtype).real.dtype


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
        self._dtype = _real_dtype(out.dtype)

    def apply(self, op: str, args: tuple[Any, ...], kwargs: dict[str, Any]) -> Tensor:
        out = Tensor(self._dtype, self._out.shape)
        if op in _LINEAR and self._out.dtype.kind == "c":
            real, imag = (
                self._translate(op, out, self._parts_of(op, name, args), kwargs)
                for name in ("real", "imag")
            )
            return _joined(real, imag)
        name = op.removeprefix("numpy.").removeprefix("fft.")
        if name in ("fft", "ifft", "rfft", "irfft"):
            return self._fourier(name, *args, **kwargs)
        if name not in _NONLINEAR or kwargs:
            raise NotImplementedError("it cannot be translated for complex numbers")
        return _NONLINEAR[name](self, *args)

    @staticmethod
    def _parts_of(op: str, name: str, args: tuple[Any, ...]) -> tuple[Any, ...]:
        return tuple(
            map_leaves(item, partial(_part, name)) if at in _LINEAR[op] else item
            for at, item in enumerate(args)
        )

    def _do(self, op: str, *items: Any) -> Tensor:
        if op == "MatMul":
            return RULES["numpy.matmul"](
                self._emitter, Tensor(self._dtype, self._out.shape), *items
            )
        return self._emitter.apply(op, self._dtype, *items)

    def product(self, a: Any, b: Any, op: str = "Mul") -> Complex:
        (p, q), (r, s) = ((_part("real", x), _part("imag", x)) for x in (a, b))
        real = self._do("Sub", self._do(op, p, r), self._do(op, q, s))
        return _joined(real, self._do("Add", self._do(op, p, s), self._do(op, q, r)))

    def conjugate(self, z: Any) -> Complex:
        return _joined(
            self._emitter.cast(_part("real", z), self._dtype), self._do("Neg", _part("imag", z))
        )

    def _scaled(self, op: str, z: Complex, by: Any) -> Complex:
        return _joined(self._do(op, z.real, by), self._do(op, z.imag, by))

    def quotient(self, a: Any, b: Any) -> Complex:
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

    def power(self, z: Any, exponent: Any) -> Tensor:
        if not isinstance(exponent, int | float) or exponent not in range(1, _LARGEST_POWER + 1):
            raise NotImplementedError("only small whole powers of complex numbers are translated")
        result = z
        for _ in range(int(exponent) - 1):
            result = self.product(result, z)
        return result

    def _fourier(
        self, name: str, a: Any, n: Any = None, axis: int = -1, norm: Any = None
    ) -> Tensor:
        emitter, inverse, axis = self._emitter, name.startswith("i"), axis % a.ndim
        length = (n or a.shape[axis]) if name == "rfft" else self._out.shape[axis]
        count = length // 2 + 1 if name == "irfft" else length
        parts = [emitter.cast(_part(part, a), self._dtype) for part in ("real", "imag")]
        parts = [self._resized(part, axis, count) for part in parts]
        scale: Any = {"ortho": 0.5, "forward": 1.0}.get(norm, 0.0)
        scale = float(length) ** (scale if inverse else -scale)
        if name == "irfft":  # each frequency stands for its mirror image too, unless it is its own
            scale = scale * np.where(2 * np.arange(count) % length == 0, 1, 2)
            scale = scale.reshape((-1,) + (1,) * (a.ndim - 1 - axis))
        if name == "irfft" or scale != 1:
            parts = [self._resized(self._do("Mul", part, scale), axis, length) for part in parts]
        # `DFT` wants a batch axis first, and the two parts last.
        shape: Shape = (1, *parts[0].shape, 1)
        pairs = emitter.concatenate([emitter.reshape(part, shape) for part in parts], a.ndim + 1)
        operands = [pairs, integers(length), integers(axis + 1)]
        pairs = emitter.node("DFT", operands, pairs.shape, inverse=int(inverse))
        index = (0, *(slice(n) for n in self._out.shape))
        out = Tensor(self._dtype, self._out.shape)
        real, imag = (RULES["numpy.getitem"](emitter, out, pairs, (*index, at)) for at in (0, 1))
        return real if name == "irfft" else _joined(real, imag)

    def _resized(self, x: Tensor, axis: int, length: int) -> Tensor:
        def with_length(n: int) -> Shape:
            return (*x.shape[:axis], n, *x.shape[axis + 1 :])

        if length <= x.shape[axis]:
            index = (*[slice(None)] * axis, slice(length))
            return RULES["numpy.getitem"](
                self._emitter, Tensor(x.dtype, with_length(length)), x, index
            )
        zeros = known(np.zeros(with_length(length - x.shape[axis]), x.dtype))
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
