"""Names for the weights and batches of a watched loop. They are looked for only when needed."""

from collections.abc import Iterable, Iterator
from functools import partial
from itertools import islice
from types import FrameType
from typing import Any
from weakref import ref

import torch
from torch import Tensor
from torch.nn import Module

from jitviz.capture.frames import outwards, variables_of
from jitviz.ir import Origin
from jitviz.ir.files import origin_of

_MOST_ITEMS = 256


class Names:
    """One model's weights go by `named_parameters()`. With several, its name goes in front."""

    def __init__(self) -> None:
        # All by id.
        self._called: dict[int, tuple[ref[Module], str]] = {}
        self._found: dict[int, tuple[ref[Module], str]] = {}  # in variables
        self._weights: dict[int, tuple[ref[Tensor], str]] = {}

    def path_of(self, part: object) -> str | None:
        entry = self._called.get(id(part))
        return entry and entry[1]

    def see_module(self, module: Any, name: str) -> None:
        if id(module) not in self._called:
            _remember(self._called, module, name)

    def of_weights(self, weights: list[Tensor], frame: FrameType | None) -> list[str]:
        known = self._weights
        if fresh := [weight for weight in weights if id(weight) not in known]:
            variables = self.search(frame)
            labels = variables | self.of_modules(fresh)
            taken = {name for _, name in known.values()}
            for weight in fresh:
                name = labels.get(id(weight), "parameter")
                name = f"{name} {len(known)}" if name in taken or name == "parameter" else name
                taken.add(name)
                _remember(known, weight, name)
        return [known[id(weight)][1] for weight in weights]

    def forget(self, weight: Tensor) -> None:
        self._weights.pop(id(weight), None)

    def search(self, frame: FrameType | None) -> dict[int, str]:
        """Note the modules in the callers' variables, and return the names of the tensors there."""
        tensors: dict[int, str] = {}
        callers = [(origin_of(outer.f_code.co_filename), outer) for outer in outwards(frame)]
        for origin, caller in sorted(callers, key=lambda pair: pair[0]):
            variables = variables_of(caller) if origin is not Origin.FRAMEWORK else {}
            for name, item in [*variables.items(), *_contents_of(variables)]:
                if issubclass(type(item), Tensor):
                    tensors.setdefault(id(item), name)
                elif issubclass(type(item), Module) and id(item) not in self._found:
                    _remember(self._found, item, name)
        return tensors

    def of_modules(self, trained: Iterable[Tensor] = ()) -> dict[int, str]:
        """The name of each parameter and buffer of the modules that ran, or that hold `trained`."""
        wanted = {*map(id, trained), *self._weights}
        models = []
        for key, (module, name) in self._modules().items():
            trainable = {id(weight) for weight in module.parameters() if weight.requires_grad}
            if key in self._called or trainable & wanted:
                models.append((module, name, trainable))
        labels: dict[int, str] = {}
        outermost: list[tuple[Module, str, set[int]]] = []
        for module, name, trainable in sorted(models, key=lambda m: -len(list(m[0].modules()))):
            if not any(trainable and trainable <= other for _, _, other in outermost):
                outermost.append((module, name, trainable))
        is_alone = sum(bool(trainable) for _, _, trainable in outermost) == 1
        for module, name, trainable in outermost:
            prefix = "" if is_alone and trainable else name
            for path, tensor in (*module.named_parameters(prefix), *module.named_buffers(prefix)):
                labels.setdefault(id(tensor), path.replace("_orig_mod.", ""))  # torch.compile's
        return labels | {key: name for key, (_, name) in self._weights.copy().items()}

    def buffers(self) -> list[Tensor]:
        return [buffer for module, _ in self._modules().values() for buffer in module.buffers()]

    def _modules(self) -> dict[int, tuple[Module, str]]:
        entries = (self._found | self._called).items()
        modules = {key: (reference(), name) for key, (reference, name) in entries}
        return {
            key: (module, name) for key, (module, name) in modules.items() if module is not None
        }


def _remember(table: dict[int, Any], item: object, name: str) -> None:
    table[id(item)] = ref(item, partial(table.pop, id(item))), name


def _contents_of(variables: dict[str, Any]) -> Iterator[tuple[str, object]]:
    """What the variables' containers and objects hold. It runs none of the user's code."""
    for name, item in variables.items():
        kind = type(item)
        if kind in (list, tuple):
            yield from ((f"{name}[{at}]", part) for at, part in enumerate(item[:_MOST_ITEMS]))
        elif issubclass(kind, dict):
            pairs = islice(dict.items(item), _MOST_ITEMS)
            yield from ((f"{name}[{key!r}]", part) for key, part in pairs if type(key) is str)
        elif kind.__dictoffset__ and not issubclass(kind, type | Tensor | type(torch)):
            attributes = islice(object.__getattribute__(item, "__dict__").items(), _MOST_ITEMS)
            yield from ((f"{name}.{key}".removeprefix("self."), part) for key, part in attributes)
