"""The results that are no arrays: Python's numbers and strings, such as a loss or a label.

Arrays of text and ONNX's maps are read as so many of those.
"""

import cmath
import re
from collections.abc import Iterator
from numbers import Complex, Integral

from jitviz.analysis.comparison.results import Results
from jitviz.analysis.comparison.run import Run
from jitviz.ir.tree import Branch, BranchKind, Leaf, Tree, child_path

_MOST_TRIED = 8
_ITEM = re.compile(r"(.*)\[(\d+)\]", re.DOTALL)  # of a list or tuple


class PlainResults:
    """It pairs them by path, then by value, then in turn. One may face an array of one element.

    - `unequal` has the pairs that differ.
    - `left_over` has each side's paths with no partner, and `opaque` those that cannot be read.
    - `is_all` says whether they are all that either run returns, and agree.
    """

    def __init__(self, runs: tuple[Run, Run], results: Results, rtol: float) -> None:
        self._rtol = rtol
        leaves = [list(_leaves(run.graph.result)) for run in runs]
        spelled = [_spelled_out(run, results.unreadable[side]) for side, run in enumerate(runs)]
        for side, found in enumerate(spelled):
            leaves[side] += [(*leaf, False) for items in found.values() for leaf in items]
            results.unreadable[side] = [at for at in results.unreadable[side] if at not in found]
        # An object such as a cache has settings, which the other side need not have.
        expected = [{path for path, _, is_setting in found if not is_setting} for found in leaves]
        plain = [
            {path: item for path, item, _ in found if isinstance(item, Complex | str | bytes)}
            for found in leaves
        ]
        self.opaque = [sorted(expected[side] - plain[side].keys()) for side in (0, 1)]
        arrays = [
            [path for path in _arrays_alone(runs, results, side) if path not in spelled[side]]
            for side in (0, 1)
        ]
        scalars = [
            _scalars(run, arrays[side]) if expected[1 - side] & plain[1 - side].keys() else {}
            for side, run in enumerate(runs)
        ]
        ours, theirs = (plain[side] | scalars[side] for side in (0, 1))
        pairs = [(ours.pop(path), theirs.pop(path)) for path in list(ours) if path in theirs]
        # Within a spelled-out result the place is the meaning, so these never pair by value.
        in_turn = (
            [path for items in found.values() for path, _ in items if path in rest]
            for found, rest in zip(spelled, (ours, theirs), strict=True)
        )
        pairs += [(ours.pop(at), theirs.pop(other)) for at, other in zip(*in_turn, strict=False)]
        ours, theirs = (
            {path: item for path, item in rest.items() if path in wanted or path in also}
            for rest, wanted, also in zip((ours, theirs), expected, scalars, strict=True)
        )
        pairs += self._pair_the_rest(ours, theirs)
        self.unequal = [pair for pair in pairs if not self._agree(*pair)]
        self.left_over = [
            [path for path in rest if path in plain[side]]
            for side, rest in enumerate((ours, theirs))
        ]
        for side, rest in enumerate((ours, theirs)):
            for path in scalars[side].keys() - rest.keys():
                arrays[side].remove(path)
                results.left_over[side].pop(path, None)
        is_complete = pairs and not any([*arrays, *self.left_over, *self.opaque, self.unequal])
        has_no_arrays = not results.pairs or any(run.returns_no_array for run in runs)
        self.is_all = bool(is_complete) and has_no_arrays

    def _pair_the_rest(
        self, ours: dict[str, object], theirs: dict[str, object]
    ) -> list[tuple[object, object]]:
        """It takes what it pairs out of both. The items of two lists keep their order."""
        pairs = []
        waiting = list(reversed(theirs))
        reached: dict[tuple[str, str], int] = {}  # for two lists, the last index paired in theirs
        for path in list(ours):
            for other in reversed(waiting[-_MOST_TRIED:]):
                if not self._agree(ours[path], theirs[other]):
                    continue
                if (item := _ITEM.fullmatch(path)) and (facing := _ITEM.fullmatch(other)):
                    lists, index = (item[1], facing[1]), int(facing[2])
                    if index < reached.get(lists, 0):
                        continue
                    reached[lists] = index
                del waiting[waiting.index(other, -_MOST_TRIED)]
                pairs.append((ours.pop(path), theirs.pop(other)))
                break
        in_turn = zip(list(ours), list(theirs), strict=False)
        return pairs + [(ours.pop(path), theirs.pop(other)) for path, other in in_turn]

    def _agree(self, item: object, other: object) -> bool:
        are_integers = isinstance(item, Integral) and isinstance(other, Integral)
        if are_integers or not (isinstance(item, Complex) and isinstance(other, Complex)):
            return item == other
        first, second = complex(item), complex(other)
        if cmath.isnan(first) and cmath.isnan(second):
            return True
        return cmath.isclose(first, second, rel_tol=self._rtol)


def _arrays_alone(runs: tuple[Run, Run], results: Results, side: int) -> list[str]:
    """The paths of the returned arrays that face no returned array."""
    if runs[side].returns_no_array:
        return []
    pairs = [] if runs[1 - side].returns_no_array else results.pairs
    paired = {pair.other if side else pair.value for pair in pairs}
    return [path for path, value in runs[side].returned.items() if value not in paired]


def _scalars(run: Run, paths: list[str]) -> dict[str, object]:
    arrays = ((path, run.fetch(run.returned[path])) for path in paths)
    return {path: data.item() for path, data in arrays if data is not None and data.size == 1}


def _spelled_out(run: Run, paths: list[str]) -> dict[str, list[tuple[str, object]]]:
    """Those of these results that hold only numbers and text, each as its items by path."""
    found = {path: list(_items(run.as_python(run.returned[path]), path)) for path in paths}
    return {
        path: items
        for path, items in found.items()
        if items and all(isinstance(item, Complex | str | bytes) for _, item in items)
    }


def _items(whole: object, path: str) -> Iterator[tuple[str, object]]:
    if isinstance(whole, dict):  # its keys are labels, which count as much as their scores
        yield from _items(list(whole), f"{path}.keys()")
    if isinstance(whole, list | dict):
        for key, part in whole.items() if isinstance(whole, dict) else enumerate(whole):
            yield from _items(part, child_path(path, key))
    else:
        yield path, whole


def _leaves(tree: Tree | None, path: str = "") -> Iterator[tuple[str, object, bool]]:
    """Each with its path, and whether it lies within an object."""
    if isinstance(tree, Leaf) and tree.value is not None:
        yield path, tree.value, False
    elif isinstance(tree, Branch):
        for key, child in tree.children.items():
            for inner, item, is_setting in _leaves(child, child_path(path, key)):
                yield inner, item, is_setting or tree.kind is BranchKind.OBJECT
