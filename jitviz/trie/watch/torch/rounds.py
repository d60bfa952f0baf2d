"""Which optimiser's step ends a pass of the loop, where there are several."""

from weakref import WeakSet

import torch
from torch import Tensor
from torch.nn import Parameter
from torch.nn.parameter import is_lazy
from torch.optim import Optimizer

from jitviz.dialects.torch import private

_FLOATS = (torch.float32, torch.bfloat16, torch.float16, torch.float64)


def weights_of(optimiser: Optimizer) -> list[Tensor]:
    """Without those that have no norm and never change, such as frozen, quantised ones."""
    weights = (weight for group in optimiser.param_groups for weight in group["params"])
    return list(filter(_may_learn, weights))


def _may_learn(weight: Tensor) -> bool:
    if type(weight) in (Parameter, Tensor) and weight.dtype in _FLOATS:
        return True
    return not is_lazy(weight) and (weight.requires_grad or private.grad_of(weight) is not None)


class Rounds:
    """In a round each optimiser steps once. Only the first round can show which comes last."""

    def __init__(self) -> None:
        self.optimisers: WeakSet[Optimizer] = WeakSet()  # all that have stepped
        self.count = 0
        self._stepped: set[int] = set()
        self._last = 0
        self._first_weights: set[int] = set()

    def is_late(self, optimiser: Optimizer) -> bool:
        """Whether it belongs to the first round, which seemed to have ended."""
        if self.count != 1 or optimiser in self.optimisers:
            return False
        return self._first_weights.isdisjoint(map(id, weights_of(optimiser)))

    def ends_with(self, optimiser: Optimizer) -> bool:
        """Call after each of its steps."""
        key, is_late = id(optimiser), self.is_late(optimiser)
        if optimiser in self.optimisers and key != self._last and key not in self._stepped:
            self._stepped.add(key)
            return False
        if is_late or not self.count:
            self._first_weights.update(map(id, weights_of(optimiser)))
        self.optimisers.add(optimiser)
        self._last = key
        self.count += not is_late
        self.restart()
        return True

    def restart(self) -> None:
        self._stepped.clear()
