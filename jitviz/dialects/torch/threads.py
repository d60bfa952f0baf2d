"""Keeping backward passes on the thread that calls them, as they are on the CPU.

Autograd gives each accelerator a thread. That has none of the caller's frames and thread-local
state, numbers its functions on its own, and runs at the same time as the CPU's part of the pass.
The device gets the same ops in the same order without it.
"""

import threading

import torch


class _Holders(threading.local):
    """The setting is each thread's own. Traces in asyncio tasks may end in any order."""

    def __init__(self) -> None:
        self.keys: set[int] = set()
        self.was_enabled = True


_HOLDERS = _Holders()


def hold_backward(holder: object) -> None:
    if not _HOLDERS.keys:
        _HOLDERS.was_enabled = torch.autograd.is_multithreading_enabled()
    _HOLDERS.keys.add(id(holder))
    torch.autograd.set_multithreading_enabled(False)


def release_backward(holder: object) -> None:
    """It may be called twice, or with no `hold_backward` before it."""
    if _HOLDERS.keys == {id(holder)}:
        torch.autograd.set_multithreading_enabled(_HOLDERS.was_enabled)
    _HOLDERS.keys.discard(id(holder))
