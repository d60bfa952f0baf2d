"""What ops drew on an accelerator. A file keeps it, since no other device can draw it again."""

from contextlib import suppress

from jitviz.dialects import dialect_named
from jitviz.errors import JitvizError
from jitviz.ir import Node
from jitviz.ir.devices import is_accelerator
from jitviz.runtime.interpreter import Arrays, Hooks
from jitviz.runtime.value_store import ValueStore
from jitviz.storage.arrays import undisturbed

MAX_DRAWN_BYTES = 64 * 2**20


def device_draws(store: ValueStore) -> Arrays:
    """The outputs of the earliest such ops, as far as they can be had again and fit."""
    wanted, room, kept = set(), MAX_DRAWN_BYTES, undisturbed(store.kept)
    for node_id, (_, device, state) in sorted(undisturbed(store.random_states).items()):
        outputs = store.graph.nodes[node_id].outputs
        if is_accelerator(device) and state is not None and any(v not in kept for v in outputs):
            room -= sum(value.type.size * value.type.itemsize for value in outputs)
            if room < 0:
                break
            wanted.add(node_id)
    drawn: Arrays = {}

    def keep(node: Node, arrays: Arrays) -> None:
        for value in node.outputs if node.id in wanted else ():
            drawn[value] = dialect_named(value.type.library).copy(arrays[value])

    if wanted:
        with suppress(JitvizError):  # as when a weight has changed since
            store.start([], Hooks(after=keep), writers=wanted).finish()
    return drawn
