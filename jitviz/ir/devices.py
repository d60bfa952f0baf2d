"""Where a node ran. A graph from a file may have been moved to other devices since."""

from collections.abc import Iterable
from enum import StrEnum

from jitviz.ir.node import Node, Value

HOST = "cpu"
_WITHOUT_QUEUE = (HOST, "meta")


class Clock(StrEnum):
    """What a node's time measures."""

    HOST = "host"  # the op itself, which ran on the CPU
    LAUNCH = "launch"  # only handing it to a device
    DEVICE = "device"  # the device's work, between two of its events


def is_accelerator(device: str) -> bool:
    return device not in _WITHOUT_QUEUE


def kind_of(device: str) -> str:
    """`cuda` for `cuda:1`."""
    return device.partition(":")[0]


def device_of(node: Node) -> str:
    """Where it would run now. A copy between the host and a device counts as the device's."""
    devices = (value.type.device for value in (*node.outputs, *node.operands))
    return next((device for device in devices if device != HOST), HOST)


def recorded_devices(node: Node) -> tuple[str, ...] | None:
    """Of a node that was moved: the device that it ran on, and then those of its outputs."""
    return node.imported.get("devices") if type(node.imported) is dict else None


def ran_on(node: Node) -> str:
    recorded = recorded_devices(node)
    return recorded[0] if recorded else device_of(node)


def held_on(node: Node, output: Value) -> str:
    recorded = recorded_devices(node)
    return recorded[1 + output.index] if recorded else output.type.device


def clock_of(node: Node, of_devices: Clock) -> Clock:
    return of_devices if is_accelerator(ran_on(node)) else Clock.HOST


def times_an_accelerator(nodes: Iterable[Node]) -> bool:
    """Whether a run used one. Another tool's program has devices too, but no times."""
    is_timed = is_used = False
    for node in nodes:
        is_timed = is_timed or node.time_ns > 0
        for value in node.outputs:  # whatever an op reads is an earlier node's output
            is_used = is_used or is_accelerator(held_on(node, value))
        if is_timed and is_used:
            return True
    return False
