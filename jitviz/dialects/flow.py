"""How an op runs its subgraphs. A library describes that as data, in `OpInfo.flow`.

The interpreter runs the bodies by this description, and the frame and the picture wire them by
it. A scan of `xs` with a running total, whose body takes `(total, x)` and gives `(total, y)`:

    Loop([[Port(start, carried=0), Port(xs, axis=0)]], [Exit(0), Exit(1, axis=0)])
"""

from collections.abc import Callable, Sequence
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import Any, NamedTuple

from jitviz.ir import Node
from jitviz.ir.nesting import results_of

# How the ops start that stand for ports and exits, once a body is put in its node's place.
GLUE = "flow."


class Port(NamedTuple):
    """What one input of a subgraph is given."""

    source: Any = None  # a value among the node's arguments, or a literal; None if the op makes it
    carried: int | None = None  # the result of a loop's body that it is after the first round
    axis: int | None = None  # each round gets the next slice along it
    reverse: bool = False
    counts: bool = False  # it is the number of the round

    @property
    def is_plain(self) -> bool:
        """Whether the body just reads `source` from outside."""
        return self.source is not None and self.carried is None and self.axis is None


class Exit(NamedTuple):
    """Which of a body's results one output of the node is."""

    result: int
    axis: int | None = None  # those of all rounds are stacked along it
    reverse: bool = False


@dataclass(frozen=True)
class Flow:
    """`ports` has a list for each subgraph. A plain `Flow` is drawn, and its library runs it."""

    ports: Sequence[Sequence[Port]]
    exits: Sequence[Exit] = ()

    @property
    def is_interpreted(self) -> bool:
        return type(self) is not Flow

    @property
    def deciders(self) -> list[Any]:
        """The arguments that decide what runs."""
        return []

    def fits(self, node: Node) -> bool:
        """A file may hold anything."""
        if list(map(len, self.ports)) != [len(body.inputs) for body in node.subgraphs]:
            return False
        return not self.is_interpreted or (
            len(self.exits) == len(node.outputs)
            and all(
                port.source is not None or port.counts for ports in self.ports for port in ports
            )
            and self._has_results([len(results_of(body)) for body in node.subgraphs])
        )

    def _has_results(self, counts: list[int]) -> bool:
        return all(item.result < min(counts) for item in self.exits)


@dataclass(frozen=True)
class Call(Flow):
    """Its one subgraph runs once, in a `context`."""

    context: Callable[[], AbstractContextManager[object]] = nullcontext


@dataclass(frozen=True)
class Branches(Flow):
    """One subgraph runs. `choose` gives its index, from the number in `selector`."""

    selector: Any = None
    choose: Callable[[Any], int] = lambda condition: 0 if condition else 1

    @property
    def deciders(self) -> list[Any]:
        return [self.selector]


@dataclass(frozen=True)
class Loop(Flow):
    """Its last subgraph runs round after round.

    It ends after `trips` rounds; when the slices run out; when the carried result `goes_on` is
    false; or, if it has two subgraphs, when the first gives false.
    """

    trips: Any = None
    goes_on: int | None = None

    @property
    def deciders(self) -> list[Any]:
        return [] if self.trips is None else [self.trips]

    @property
    def starts(self) -> dict[int, Any]:
        """What each carried result is before the first round."""
        return {port.carried: port.source for port in self.ports[-1] if port.carried is not None}

    def _has_results(self, counts: list[int]) -> bool:
        starts = self.starts
        kept = [item.result for item in self.exits if item.axis is None]
        read = [port.carried for port in self.ports[0]]
        return (
            counts[:-1] in ([], [1])
            and all(
                result in starts for result in [*kept, *read, self.goes_on] if result is not None
            )
            and all(at < counts[-1] for at in [*starts, *(item.result for item in self.exits)])
        )


def plain_ports(sources: Sequence[Any]) -> list[Port]:
    return [Port(source) for source in sources]


def carried_ports(sources: Sequence[Any], first: int = 0) -> list[Port]:
    """The body's results from `first` on take their place."""
    return [Port(source, carried=at) for at, source in enumerate(sources, first)]


def exits_in_order(node: Node, stacked_from: int | None = None) -> list[Exit]:
    """Each output is the result at its own place, and from `stacked_from` on a stack of them."""
    count = len(node.outputs)
    first = count if stacked_from is None else stacked_from
    return [Exit(at, axis=0 if at >= first else None) for at in range(count)]
