"""Each op's time on its device, from a pair of events. Only the end of the trace waits for them."""

from collections import deque
from collections.abc import Callable, Iterable
from typing import Any

import torch

from jitviz.capture.recorder import Recorder
from jitviz.dialects.torch import devices
from jitviz.ir.devices import Clock

# With more pairs than this, those that the device has passed are read and let go.
_MOST_PENDING = 2048


class DeviceTimes:
    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._pending: deque[tuple[int, torch.Event, torch.Event]] = deque()
        self._times_ns: dict[int, int] = {}
        self._failure: Exception | None = None

    def timed(self, call: Callable[..., Any], *, is_view: bool) -> Callable[..., Any]:
        """`call` between two events. The next node to be recorded must be its own."""

        def run(*args: Any, **kwargs: Any) -> Any:
            device = _device_in((kwargs.get("device"), *args, *kwargs.values()))
            if device is None or self._failure:
                return call(*args, **kwargs)
            node_id = len(self._recorder.graph)
            self._times_ns[node_id] = 0
            start = None if is_view else self._event(device)  # a view gives it no work
            result = call(*args, **kwargs)
            if start is not None and (end := self._event(device)) is not None:
                self._pending.append((node_id, start, end))
                self._read(_MOST_PENDING, waits=False)
            return result

        return run

    def finish(self) -> None:
        """Put the times in place of the launches'. If any is missing, all stay as they are."""
        graph = self._recorder.graph
        self._read(0, waits=True)
        if self._failure:
            graph.clock = Clock.LAUNCH
            self._recorder.notice(
                "The times are those of launches, since the device's events failed: "
                + str(self._failure).partition("\n")[0]
            )
            return
        for node_id, time_ns in self._times_ns.items():
            if node_id < len(graph):  # an interrupt may have come before the last was recorded
                graph.amend(node_id, "time_ns", time_ns)
        self._times_ns.clear()

    def _event(self, device: torch.device) -> torch.Event | None:
        try:
            event = torch.Event(device=devices.resolved(device), enable_timing=True)
            event.record(torch.accelerator.current_stream(devices.resolved(device).index))
        except RuntimeError as error:
            self._failure = error.with_traceback(None)
            return None
        return event

    def _read(self, left: int, *, waits: bool) -> None:
        pending = self._pending
        try:
            while len(pending) > left and not self._failure:
                node_id, start, end = pending[0]
                if not end.query():
                    if not waits:
                        break
                    end.synchronize()
                self._times_ns[node_id] = max(0, round(start.elapsed_time(end) * 1e6))
                pending.popleft()
        except RuntimeError as error:
            self._failure = error.with_traceback(None)


def _device_in(items: Iterable[object]) -> torch.device | None:
    """The first accelerator that these arguments name or lie on."""
    for item in items:
        if isinstance(item, list | tuple):
            device = _device_in(item)
        else:
            device = item.device if isinstance(item, torch.Tensor) else item  # type: ignore[assignment]
        if isinstance(device, torch.device) and device.type not in ("cpu", "meta"):
            return device
    return None
