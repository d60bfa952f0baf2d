"""The samples that a method was measured on, which its view can run again."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, replace

import xxhash

from jitviz.lowering.backend import Inputs

MOST_SAMPLES, MOST_BYTES = 1000, 2**27


@dataclass(frozen=True, slots=True, eq=False)
class Sample:
    key: str  # a digest of the inputs
    inputs: Inputs
    harm: float | None = None  # the greatest output error that it has led to

    @classmethod
    def of(cls, inputs: Inputs) -> Sample:
        """It holds copies, since a loader may fill the same buffer again."""
        digest = xxhash.xxh3_128(repr([(a.shape, a.dtype.str) for a in inputs]).encode())
        for array in inputs:
            digest.update(array.tobytes())
        return cls(digest.hexdigest(), [array.copy() for array in inputs])

    @property
    def nbytes(self) -> int:
        return sum(array.nbytes for array in self.inputs)


class KeptSamples:
    """Past the limits, those that led to the least error are let go."""

    def __init__(self) -> None:
        self.kept: dict[str, Sample] = {}
        self.in_use: frozenset[str] = frozenset()
        self.dropped: set[str] = set()
        self.version = 0  # goes up at each change
        self._indices: dict[str, int] = {}  # in the latest list

    def copy(self) -> KeptSamples:
        other = KeptSamples()
        other.kept, other.dropped = self.kept.copy(), self.dropped.copy()
        other.in_use, other._indices = self.in_use, self._indices
        return other

    def listing(self, samples: Iterable[Sample]) -> Iterator[Sample]:
        """Pass on the user's list, and note each sample's index in it."""
        self._indices = {}
        for index, sample in enumerate(samples):
            self._indices.setdefault(sample.key, index)
            yield sample

    def numbers(self) -> dict[str, int]:
        """Those of the latest list go by their index, as in its frame. The others follow."""
        indices = self._indices.copy()
        others = [key for key in self.kept.copy() if key not in indices]
        first = max(indices.values(), default=-1) + 1
        return indices | {key: number for number, key in enumerate(others, first)}

    def add(self, sample: Sample, error: float | None = None) -> None:
        sample = self.kept.get(sample.key, sample)
        if error is not None:
            sample = replace(sample, harm=max(error, sample.harm or 0))
        self.kept[sample.key] = sample
        self.dropped.discard(sample.key)
        # The newest stays, since it may be about to be used, and so does the worst.
        while len(self.kept) > 2 and self._is_full():
            older = (other for other in self.kept.values() if other is not sample)
            self.dropped.add(self.kept.pop(min(older, key=lambda other: other.harm or 0).key).key)
        self.version += 1

    def use(self, keys: Iterable[str]) -> None:
        self.in_use = frozenset(keys)
        self.version += 1

    def forget_unused(self) -> None:
        self.kept = {sample.key: sample for sample in self.used()}
        self.dropped &= self.in_use
        self.version += 1

    def used(self) -> list[Sample]:
        return [sample for sample in self.kept.copy().values() if sample.key in self.in_use]

    def measured(self) -> list[Sample]:
        """With those in use. Another that was only debugged may be one that the source refuses."""
        kept = self.kept.copy().values()
        return [sample for sample in kept if sample.harm is not None or sample.key in self.in_use]

    def _is_full(self) -> bool:
        size = sum(sample.nbytes for sample in self.kept.values())
        return len(self.kept) > MOST_SAMPLES or size > MOST_BYTES
