"""What a finished trace says of the ops that it could not see."""

from jitviz.capture.numpy.traced import is_plain_numbers
from jitviz.capture.recorder import Recorder
from jitviz.ir import CONSTANT, Kind
from jitviz.ir.tree import tree_values

_COMPILED_CALL = "_TorchDynamoContext.__call__."
_MOST_NAMED = 4


def note_unseen_ops(recorder: Recorder) -> None:
    graph = recorder.graph
    if any(code.co_qualname.startswith(_COMPILED_CALL) for code in recorder.locator.codes):
        recorder.notice(
            "Code under torch.compile ran eagerly, so that its ops could be recorded. These are "
            "not its compiled kernels, whose numbers may differ. jv.watch leaves it compiled."
        )
    unseen = [
        path.removeprefix("['").replace("']", "", 1) if recorder.take_input else f"result{path}"
        for path, value in tree_values(graph.result)
        if graph.nodes[value.node].op == CONSTANT and is_plain_numbers(graph.arrays.get(value.node))
    ]
    if unseen:
        more = len(unseen) - _MOST_NAMED
        names = ", ".join(unseen[:_MOST_NAMED]) + (f" and {more} more" if more > 0 else "")
        note_plain_arrays(recorder, f"{names} came from code that the trace did not see")
    elif not any(node.kind is Kind.OP for node in graph.nodes):
        note_plain_arrays(recorder, "No array op was seen")
    elif recorder.plain_array_source:
        note_plain_arrays(recorder, f"{recorder.plain_array_source} returned a plain array")


def note_plain_arrays(recorder: Recorder, finding: str) -> None:
    recorder.notice(
        f"{finding}. NumPy ops on nothing but plain arrays are not recorded. "
        f"To follow such an array, {recorder.how_to_follow}."
    )
