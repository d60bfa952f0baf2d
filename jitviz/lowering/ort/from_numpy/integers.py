"""Integer arithmetic that keeps every bit, where ONNX Runtime goes through floats or traps."""

from functools import partial, reduce

import numpy as np

from jitviz.lowering.ort.from_numpy.emitter import BOOL, INT64, Emitter, Operand, Tensor, tensor_of


def divmod_truncated(
    emitter: Emitter, dtype: np.dtype, a: Operand, b: Operand
) -> tuple[Tensor, Tensor]:
    """A division by 0 gives 0, as in NumPy. That, or the least integer by -1, kills a process."""
    a, b = emitter.cast(a, dtype), emitter.cast(b, dtype)
    unsafe = [0, -1] if dtype.kind == "i" else [0]
    if b.array is not None and not np.isin(b.array, unsafe).any():
        return _divmod(emitter, dtype, a, b)
    tests = [emitter.test("Equal", dtype, b, divisor) for divisor in unsafe]
    is_unsafe = emitter.logic("Or", tests[0], tests[-1])
    quotient, rest = _divmod(emitter, dtype, a, emitter.where(is_unsafe, 1, b, dtype))
    product = emitter.apply("Mul", dtype, a, b)  # the quotient by 0 and by -1
    return emitter.where(is_unsafe, product, quotient, dtype), rest


def _divmod(emitter: Emitter, dtype: np.dtype, a: Tensor, b: Tensor) -> tuple[Tensor, Tensor]:
    quotient = emitter.apply("Div", dtype, a, b)
    return quotient, emitter.apply("Sub", dtype, a, emitter.apply("Mul", dtype, quotient, b))


def power(emitter: Emitter, dtype: np.dtype, base: Operand, exponent: Operand) -> Tensor:
    """By repeated squaring, with a round for each bit that the exponent can have."""
    square, exponent = emitter.cast(base, dtype), tensor_of(exponent)
    if exponent.array is not None:
        largest = int(exponent.array.max(initial=0))
    else:
        largest = 1 if exponent.dtype == BOOL else int(np.iinfo(exponent.dtype).max)
    is_fixed, factors = exponent.array is not None and not exponent.shape, []
    for place in range(max(largest.bit_length(), 1)):
        square = emitter.apply("Mul", dtype, square, square) if place else square
        if not is_fixed or not largest:
            bit = emitter.apply("BitwiseAnd", dtype, exponent, np.array(1 << place, dtype))
            factors.append(emitter.where(bit, square, 1, dtype))
        elif largest >> place & 1:
            factors.append(square)
    return reduce(partial(emitter.apply, "Mul", dtype), factors)


def shift(direction: str, emitter: Emitter, dtype: np.dtype, a: Operand, count: Operand) -> Tensor:
    """`BitShift` takes only unsigned integers, and is undefined from their width on."""
    unsigned = np.dtype(np.uint64 if dtype.itemsize == 8 else np.uint32)
    a, count = emitter.cast(a, dtype), emitter.cast(emitter.cast(count, dtype), unsigned)
    fits = emitter.test("Less", unsigned, count, 8 * dtype.itemsize)
    signs = None
    if direction == "RIGHT" and dtype.kind == "i":  # shift a negative number's complement
        signs = emitter.apply("Neg", dtype, emitter.test("Less", dtype, a, 0))
        a = emitter.apply("BitwiseXor", dtype, a, signs)
    count = emitter.where(fits, count, 0, unsigned)
    moved = emitter.apply("BitShift", unsigned, a, count, direction=direction)
    moved = emitter.where(fits, moved, 0, dtype)
    return moved if signs is None else emitter.apply("BitwiseXor", dtype, moved, signs)


def in_signed_order(emitter: Emitter, x: Tensor) -> Tensor:
    """uint64 as int64 with the top bit flipped, which sorts alike. Other dtypes stay."""
    return flip_top_bit(emitter, x) if x.dtype == np.uint64 else x


def flip_top_bit(emitter: Emitter, x: Tensor) -> Tensor:
    return emitter.apply("BitwiseXor", INT64, x, -(2**63))
