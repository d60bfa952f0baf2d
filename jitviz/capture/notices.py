"""What a finished trace says of the ops that it could not see."""

from types import FrameType, FunctionType, MethodType

from jitviz.capture.bytecode import flow_of, may_compute
from jitviz.capture.numpy.traced import is_plain_numbers
from jitviz.capture.operands import resolve, variables_in
from jitviz.capture.recorder import THREAD, Recorder
from jitviz.ir import CONSTANT, Kind, Origin
from jitviz.ir.files import origin_of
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


def note_helper(cell: FrameType) -> None:
    """Remember it if the plain array that `cell` is offering came from a function of the user's.

    Until a trace has made a stand-in, nothing else sees such a function get its arrays.
    """
    recorders = [recorder for recorder in THREAD.started if not recorder.plain_array_source]
    steps = reversed(flow_of(cell.f_code).steps) if recorders else ()
    maker = next((step for step in steps if step.is_offered and step.offset < cell.f_lasti), None)
    if maker is None or not maker.is_call:
        return
    called = resolve(maker.operands[0], variables_in(cell))
    function = called.__func__ if type(called) is MethodType else called
    if type(function) is not FunctionType:
        return
    if origin_of(function.__code__.co_filename) is Origin.USER and may_compute(function.__code__):
        for recorder in recorders:
            recorder.plain_array_source = f"{function.__qualname__}()"


def note_plain_arrays(recorder: Recorder, finding: str) -> None:
    recorder.notice(
        f"{finding}. NumPy ops on nothing but plain arrays are not recorded. "
        f"To follow such an array, {recorder.how_to_follow}."
    )
