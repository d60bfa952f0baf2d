"""What `torch.cuda` and its like do without the dispatcher."""

import sys
from collections.abc import Callable
from functools import cache, partial, wraps
from types import ModuleType
from typing import Any

import torch
from torch import Tensor

from jitviz.capture.patches import Cleanup, set_attribute
from jitviz.dialects.torch import devices
from jitviz.dialects.torch.capture.mode import record_unseen, recording_modes

Function = Callable[..., Any]

_CUDA_GRAPHS = {
    "capture_begin": "a CUDA graph was captured, so some ops were recorded that did not run",
    "replay": "a CUDA graph was replayed, and its kernels are not recorded",
}


@cache
def stand_ins(kind: str | None) -> dict[ModuleType, dict[str, Function]]:
    """Recording versions of the functions of an accelerator's generators, by module and name."""
    module = devices.module_of(kind or "")
    if kind is None or module is None:
        return {}
    own = dict(vars(module))

    def named(device: Any) -> torch.device:
        index = device if isinstance(device, int) else torch.device(device or kind).index
        return devices.resolved(kind) if index is None else torch.device(kind, index)

    def get_rng_state(device: Any = None) -> Tensor:
        device = named(device)
        state = _record("get_rng_state", (device,), partial(own["get_rng_state"], device), device)
        for mode in recording_modes():  # a file may be replayed with another kind of generator
            value = mode.tensors.value_of(state)
            value.type = value.type._replace(dynamic=True)
        return state

    def set_rng_state(new_state: Tensor, device: Any = None) -> None:
        args = new_state, named(device)
        _record("set_rng_state", args, partial(own["set_rng_state"], *args), args[1])

    def set_rng_state_all(new_states: Any) -> None:
        for index, state in enumerate(new_states):
            set_rng_state(state, index)

    def seeding(name: str, seed: int) -> None:
        # Until it has started, the current device is the first.
        one = named(None) if devices.is_started(kind) else torch.device(kind, 0)
        device = torch.device(kind) if name.endswith("_all") else one
        _record("manual_seed", (int(seed), device), partial(own[name], seed), None)

    versions: dict[str, Function] = {
        "get_rng_state": get_rng_state,
        "set_rng_state": set_rng_state,
        "get_rng_state_all": lambda: list(map(get_rng_state, range(module.device_count()))),
        "set_rng_state_all": set_rng_state_all,
        **{name: partial(seeding, name) for name in ("manual_seed", "manual_seed_all")},
    }
    table = {name: _if_traced(own[name], item) for name, item in versions.items() if name in own}
    homes = {module, sys.modules.get(f"{module.__name__}.random")}
    return {home: table for home in homes if home and vars(home).keys() >= table.keys()}


def _if_traced(original: Function, version: Function) -> Function:
    @wraps(original)
    def stand_in(*args: Any, **kwargs: Any) -> Any:
        return (version if recording_modes() else original)(*args, **kwargs)

    return stand_in


def _record(name: str, args: tuple[Any, ...], run: Function, device: torch.device | None) -> Any:
    if device is not None:
        for mode in recording_modes():
            mode.generators.stream_of(device)
    return record_unseen(f"torch.{name}", args, run, moves_generators=True)


def refuse_cuda_graphs(undo: Cleanup) -> None:
    for name, reason in _CUDA_GRAPHS.items():
        original = getattr(torch.cuda.CUDAGraph, name)
        set_attribute(undo, torch.cuda.CUDAGraph, name, _obstructing(original, reason))


def _obstructing(original: Function, reason: str) -> Function:
    @wraps(original)
    def method(*args: Any, **kwargs: Any) -> Any:
        for mode in recording_modes():
            mode.recorder.obstruct(reason, notice=True)
        return original(*args, **kwargs)

    return method
