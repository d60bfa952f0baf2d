"""Where two runs part, and why."""

import math
from dataclasses import dataclass, replace
from enum import StrEnum

import numpy as np

from jitviz.analysis.comparison.axes import error_as_part
from jitviz.analysis.comparison.elements import Gap, gap_between
from jitviz.analysis.comparison.growth import Growth
from jitviz.analysis.comparison.matching import Matching
from jitviz.analysis.comparison.pairs import Pair
from jitviz.analysis.comparison.suspects import Region
from jitviz.dialects import draws
from jitviz.ir import Value

_ROUGH = 25  # a jump that quantisation may make by itself
_MOST_WEIGHT_PAIRS = 64


class Cause(StrEnum):
    INPUTS = "inputs"
    WEIGHTS = "weights"
    FAULT = "fault"
    SHAPE = "shape"
    RANDOM = "random"
    ROUNDING = "rounding"


@dataclass(frozen=True)
class Divergence:
    """`pair` is the first that disagrees. The suspects lead to `origin`, where the error jumps.

    The two are one, unless a small fault passes the tolerance only further on.
    """

    kind: Cause
    pair: Pair
    origin: Pair
    error_before: float
    suspects: tuple[int, ...]
    other_suspects: tuple[int, ...]


class Search:
    """It drops false pairs from the matching, and adds those that only a fault's place reveals."""

    def __init__(self, matching: Matching, rtol: float) -> None:
        self._matching, self._rtol, self._runs = matching, rtol, matching.runs
        names, other_names = ({node.label for node in run.graph.parameters} for run in self._runs)
        self._has_same_weights = names == other_names
        self._growth = growth = Growth(matching, rtol)
        # A weight that only resembles another may have a norm folded into it. It gets the blame
        # only once the ops that read it have.
        self._doubtful = [
            pair
            for pair in matching.pairs
            if self._are_sources(pair) and growth.jump(pair) and not self._are_surely_one(pair)
        ]
        matching.discard({*filter(growth.is_lookalike, matching.pairs), *self._doubtful})
        if self._doubtful:
            self._growth = Growth(matching, rtol)

    def first_divergence(self) -> Divergence | None:
        growth = self._growth
        differing = sorted(filter(growth.matters, self._matching.pairs), key=self._when_used)
        if not differing:
            return None
        for pair in sorted(differing, key=lambda pair: not self._are_inputs(pair)):
            if self._are_sources(pair) and growth.jump(pair):
                return self._at_source(pair)
        first = differing[0]
        origin = growth.largest_jump(self._leading_to(first))
        lost = growth.largest_jump(filter(growth.is_lost_part, differing))
        # A rough quantised layer is a lesser loss than a part that is gone altogether.
        if lost and not (origin and growth.jump(origin) > _ROUGH):
            return self._at_fault(lost, lost)
        if origin:
            return self._at_fault(first, origin)
        if origin := growth.largest_jump(differing):
            return self._at_fault(origin, origin)
        regions = self._regions(first, math.inf)
        suspects = (region.node_ids for region in regions)
        return Divergence(Cause.ROUNDING, first, first, growth.inherited(first), *suspects)

    def _when_used(self, pair: Pair) -> tuple[int, bool, int]:
        run, other_run = self._runs
        time, readers = run.times[pair.value], run.readers.get(pair.value)
        is_source = run.is_source(pair.value)
        return (
            readers[0].id if is_source and readers else time,
            not is_source,
            other_run.times[pair.other],
        )

    def _are_inputs(self, pair: Pair) -> bool:
        return self._runs[0].is_input(pair.value) and self._runs[1].is_input(pair.other)

    def _are_sources(self, pair: Pair) -> bool:
        return self._runs[0].is_source(pair.value) and self._runs[1].is_source(pair.other)

    def _are_surely_one(self, pair: Pair) -> bool:
        matching = self._matching
        if matching.is_same_program or pair.result is not None:
            return True
        is_named = self._has_same_weights and matching.is_named_alike(pair)
        return is_named or self._are_inputs(pair)

    def _leading_to(self, end: Pair) -> list[Pair]:
        behind = {end.value}, {end.other}
        for run, found in zip(self._runs, behind, strict=True):
            for value in reversed(run.times):
                if value in found:
                    found.update(run.parents[value])
        pairs = [p for p in self._matching.pairs if p.value in behind[0] or p.other in behind[1]]
        return sorted(pairs, key=self._when_used)

    def _regions(self, pair: Pair, level: float) -> tuple[Region, Region]:
        matching = self._matching
        return Region(matching, 0, pair.value, level), Region(matching, 1, pair.other, level)

    def _at_source(self, pair: Pair, *also: Region) -> Divergence:
        kind = Cause.INPUTS if self._are_inputs(pair) else Cause.WEIGHTS
        if kind is Cause.WEIGHTS and pair.result is not None:
            kind = Cause.FAULT  # a constant that is returned is the work of untraced code
        suspects = [{pair.value.node}, {pair.other.node}]
        for ids, region in zip(suspects, also, strict=False):
            ids.update(region.node_ids)
        return Divergence(kind, pair, pair, 0.0, *(tuple(sorted(ids)) for ids in suspects))

    def _at_fault(self, first: Pair, origin: Pair) -> Divergence:
        if self._are_sources(origin):
            return replace(self._at_source(origin), pair=first)
        expected = self._growth.expected(origin)
        before = self._growth.inherited(origin)
        # Halfway up the jump, on a logarithmic scale.
        level = math.sqrt(expected * min(self._growth.severity(origin), 1.0))
        regions = self._regions(origin, level)
        if nearer := self._first_layer(regions, level):
            first = origin = nearer
            regions = self._regions(origin, level)
        elif fuller := self._with_bias(regions):
            first, origin = (fuller if first is origin else first), fuller
            regions = self._regions(origin, level)
        elif not any(map(self._matching.best[0].get, regions[0].weights())):
            regions = self._narrowed(regions, level)
        if weights := self._differing_weights(regions, level):
            return self._at_source(weights, *regions)
        kind = Cause.SHAPE if origin.axes is None else Cause.FAULT
        if any(map(_draws, regions)):
            kind = Cause.RANDOM
        return Divergence(kind, first, origin, before, *(region.node_ids for region in regions))

    def _first_layer(self, regions: tuple[Region, Region], level: float) -> Pair | None:
        """After a gross fault nothing resembles anything, but one weight's readers correspond."""
        ours, theirs = regions
        readers: dict[Value, Value] = {}
        for value in reversed(theirs.values):
            readers |= dict.fromkeys(theirs.weights_read(value), value)
        best = self._matching.best[0]

        def facing(value: Value) -> list[Value]:
            pairs = filter(None, map(best.get, ours.weights_read(value)))
            return [readers[pair.other] for pair in pairs if pair.other in readers]

        layers = [value for value in ours.layers() if facing(value)]
        if not layers:
            return None
        # One side may add the bias in the same op as the product, and the other in the next.
        other = max(facing(layers[0]), key=theirs.run.times.__getitem__)
        value = layers[0]
        for later in layers[1:3]:
            if facing(later) == [other] and not set(ours.weights_read(later)) & set(
                ours.weights_read(value)
            ):
                value = later
        if value is ours.values[-1] or other is theirs.values[-1]:
            return None
        data, other_data = ours.run.fetch(value), theirs.run.fetch(other)
        if data is None or other_data is None:
            return None
        size, other_size = data.size, other_data.size
        if size != other_size and size * ours.uses(value) == other_size * theirs.uses(other):
            return None  # one side loops over the batch, so these two are not comparable
        pair = self._matching.measurer.at_best(value, other, data, other_data)
        if pair.severity <= max(level, self._rtol) or _is_part(data, other_data, level):
            return None
        return self._added(pair)

    def _with_bias(self, regions: tuple[Region, Region]) -> Pair | None:
        """A fused op may look more like the other's product than like that plus a wrong bias."""
        counts = [len(region.weights()) for region in regions]
        ours, theirs = regions
        ends = ours.extended(counts[1] - counts[0]), theirs.extended(counts[0] - counts[1])
        if ends == (ours.end, theirs.end):
            return None
        pair = self._measured(*ends)
        if pair is None or pair.agrees(self._rtol):
            return None
        return self._added(pair)

    def _measured(self, value: Value, other: Value) -> Pair | None:
        data, other_data = self._runs[0].fetch(value), self._runs[1].fetch(other)
        if data is None or other_data is None:
            return None
        return self._matching.measurer.at_best(value, other, data, other_data)

    def _added(self, pair: Pair) -> Pair:
        known = self._matching.best[0].get(pair.value)
        if known and known.other is pair.other:
            return known
        self._matching.add(pair)
        return pair

    def _narrowed(self, regions: tuple[Region, Region], level: float) -> tuple[Region, Region]:
        """With no weight in common to go by: the first few of many layers."""
        end, other_end = (region.end_of_first_layers() for region in regions)
        if end is None or other_end is None:
            return regions
        return Region(self._matching, 0, end, level), Region(self._matching, 1, other_end, level)

    def _differing_weights(self, regions: tuple[Region, Region], level: float) -> Pair | None:
        """A weight that the suspects read, and that the other side's do not have in any form."""
        ours, theirs = (
            {
                value: data
                for value in region.weights()
                if value not in best
                and (data := region.run.source(value)) is not None
                and data.min() != data.max()
            }
            for region, best in zip(regions, self._matching.best, strict=True)
        )
        is_balanced = len(ours) == len(theirs)  # else one side has folded some into others
        for pair in self._doubtful if is_balanced else ():
            if pair.value in regions[0].sources and pair.other in regions[1].sources:
                return self._added(pair)
        if len(ours) * len(theirs) > _MOST_WEIGHT_PAIRS:
            return None
        for small, large, is_ours in ((ours, theirs, True), (theirs, ours, False)):
            for value, data in small.items():
                errors = {
                    other: error
                    for other, other_data in large.items()
                    if (data.size < other_data.size or is_balanced)
                    and (error := _error_within(other_data, data)) is not None
                }
                if errors and min(errors.values()) > max(level, self._rtol):
                    other = min(errors, key=errors.__getitem__)
                    ends = (value, other) if is_ours else (other, value)
                    pair = self._matching.measurer.at_best(*ends, ours[ends[0]], theirs[ends[1]])
                    if pair.axes is None:
                        pair.severity = errors[other]
                        pair.gap = Gap(errors[other], 1.0, 1.0)
                    return self._added(pair)
        return None


def _draws(region: Region) -> bool:
    graph = region.run.graph
    return any(draws(graph, graph.nodes[node_id]) for node_id in region.node_ids)


def _is_part(data: np.ndarray, other: np.ndarray, level: float) -> bool:
    """As when one side loops over the heads or the batch."""
    part, whole = sorted((data, other), key=np.size)
    error = error_as_part(whole, part) if 0 < part.size < whole.size else None
    return error is not None and error <= level


def _error_within(whole: np.ndarray, part: np.ndarray) -> float | None:
    """How far `part` is from being `whole` in any order, or a block of it. None if it cannot be."""
    if part.size == whole.size:
        ranks, other_ranks = (np.argsort(item, axis=None, kind="stable") for item in (whole, part))
        if np.array_equal(ranks, other_ranks) or np.array_equal(ranks[::-1], other_ranks):
            return 0.0  # one is computed from the other, as `sqrt(variance + eps)` is
        return gap_between(np.sort(whole, axis=None), np.sort(part, axis=None)).error
    is_like = part.size < whole.size <= 16 * part.size
    is_like &= np.squeeze(part).ndim == np.squeeze(whole).ndim
    return error_as_part(whole, part) if is_like else None
