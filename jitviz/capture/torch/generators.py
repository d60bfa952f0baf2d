"""PyTorch's random generators during a trace."""

from typing import Any

import torch

from jitviz.capture.draws import Stream
from jitviz.capture.recorder import Recorder
from jitviz.dialects.torch import DIALECT, private
from jitviz.dialects.torch.ops import global_random_state
from jitviz.ir import NO_KWARGS, Value

# `Generator.seed()` picks 53 bits, so nearly always more than this.
_LARGEST_USUAL_SEED = 2**32


class TorchStream(Stream):
    guard_op, jump_op = "torch.random_state", "torch.set_rng_state"

    def digest(self) -> object:
        return global_random_state()

    def state(self) -> tuple[Any, ...]:
        with private.hidden_from_modes():
            return (torch.default_generator.get_state(),)


class Generators:
    """The user's own generator is held by reference. One made on the way is baked in."""

    def __init__(self, recorder: Recorder) -> None:
        self._recorder = recorder
        self._known: dict[int, tuple[Any, Value, str]] = {}  # by address, with the last state seen

    def knows(self, generator: torch.Generator) -> bool:
        return private.generator_address(generator) in self._known

    def bind(self, generator: torch.Generator, value: Value) -> None:
        if value.buffer in self._recorder.recall.originals:
            entry = (generator, value, DIALECT.digest(generator))
            self._known[private.generator_address(generator)] = entry

    def value_of(self, generator: torch.Generator) -> Value:
        recorder = self._recorder
        if not self.knows(generator):
            self._check_seed(generator)
            return recorder.constant(generator)
        _, value, digest = self._known[private.generator_address(generator)]
        if digest == DIALECT.digest(generator) or _is_global(generator):
            return value
        self._check_seed(generator)
        fresh = torch.Generator(generator.device).manual_seed(generator.initial_seed())
        if DIALECT.digest(fresh) != DIALECT.digest(generator):
            name = recorder.graph.nodes[value.buffer.node].label
            recorder.obstruct(f"the generator {name} was drawn from or set in an unrecorded way")
        operands = (value, recorder.constant(generator))  # it was seeded again
        outputs = [(generator, value.type, value.buffer)]
        recorder.prepare(operands, (value,))
        node = recorder.record(
            "torch.set_generator", operands, NO_KWARGS, operands, outputs, writes=(value,)
        )
        self.bind(generator, node.outputs[0])
        return node.outputs[0]

    def settle(self) -> None:
        """Note what has become of each since its last recorded draw."""
        for generator, _, _ in list(self._known.values()):
            self.value_of(generator)

    def _check_seed(self, generator: torch.Generator) -> None:
        """A compiled method cannot be watched, so a seed that may be from `seed()` counts as so."""
        recorder = self._recorder
        if generator.initial_seed() > _LARGEST_USUAL_SEED and any(
            "seed" in code.co_names for code in recorder.locator.codes
        ):
            recorder.obstruct("a torch.Generator was seeded at random: use manual_seed")


def _is_global(generator: torch.Generator) -> bool:
    return private.generator_address(generator) == private.generator_address(
        torch.default_generator
    )
