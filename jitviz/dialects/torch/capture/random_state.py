"""The global generators, of which the CPU and each device have one."""

from collections.abc import Iterable, Mapping
from functools import partial
from typing import Any

import torch

from jitviz.capture.draws import RandomStream
from jitviz.capture.recorder import Recorder
from jitviz.dialects.torch import devices
from jitviz.dialects.torch.devices import CPU
from jitviz.ir import Value


class GlobalGenerators:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._streams: dict[torch.device, RandomStream] = {}
        for device in (CPU, *devices.started_devices()):
            self.stream_of(device)

    def stream_of(self, device: torch.device) -> RandomStream:
        """A device that the traced code starts is followed from its first use."""
        if device not in self._streams:
            which = () if device == CPU else (device,)
            guard = "torch.random_state", partial(devices.rng_digest, device)
            jump = "torch.set_rng_state", lambda: (devices.unseen_rng_state(device),)
            self._streams[device] = RandomStream(self._recorder, guard, jump, which)
        return self._streams[device]

    def settle(self) -> None:
        for stream in self._streams.values():
            stream.settle()

    def mark(self) -> None:
        for stream in self._streams.values():
            stream.mark()


def drawing_device(operands: Iterable[Value], kwargs: Mapping[str, Any]) -> torch.device:
    """The one whose generator an op draws from. A device's op may take a CPU scalar first."""
    held = (value.type.device for value in operands if value.type.device != "cpu")
    device = devices.resolved(kwargs.get("device") or next(held, CPU))
    return device if devices.module_of(device.type) else CPU
