"""JAX's arrays as records: a NumPy array, with the dtype and whether that is weak."""

from jitviz.dialects.codec import ArrayRecord, Codec, Described, Memory
from jitviz.dialects.jax.arrays import KEY_KINDS, from_numpy, is_key
from jitviz.ir import Array, ArrayType

_WEAK = "weak"


class JaxCodec(Codec):
    def describe(self, array: Array) -> Described | None:
        kind = self.dialect.type_of(array)
        if array.is_deleted() or (is_key(array) and kind.dtype not in KEY_KINDS):
            return None
        flags = (_WEAK,) * kind.weak + ("parameter",) * self.dialect.is_trainable(array)
        record = ArrayRecord("jax", kind.form, kind.dtype, itemsize=kind.itemsize, flags=flags)
        return record, [self.dialect.to_numpy(array)]

    def build(self, record: ArrayRecord, memory: Memory | None, components: list[Array]) -> Array:
        (data,) = components
        kind = ArrayType("jax", record.dtype, data.shape, weak=_WEAK in record.flags)
        return from_numpy(data, kind)
