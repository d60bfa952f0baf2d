"""What this release of PyTorch has, and the one line for what it lacks.

A name is written as for `pkgutil.resolve_name`: `torch._C:_DisableAutocast`.
"""

from collections.abc import Callable
from pkgutil import resolve_name
from typing import Any, NoReturn

import torch

from jitviz.errors import VersionError

# As docs/install.md and `make test-versions` have them.
OLDEST, NEWEST_TESTED = "2.6", "2.14"


def release() -> str:
    return str(torch.__version__).partition("+")[0]


def is_before(version: str) -> bool:
    """A nightly or a vendor's build, such as 2.6.0a0+df5bbc0, counts as its release."""
    here, asked = (tuple(map(int, text.split(".")[:2])) for text in (release(), version))
    return here < asked


def find(*names: str) -> Any:
    """The first of these that this release has, or None."""
    for name in names:
        try:
            return resolve_name(name)
        except (ImportError, AttributeError):
            continue
    return None


def need(*names: str, feature: str = "jitviz", since: str = OLDEST) -> Any:
    """The first of these that this release has. Without any, one line says what `feature` needs."""
    found = find(*names)
    if found is None:
        raise refusal(feature, since, names[0].replace(":", "."))
    return found


def needed_when_called(name: str, feature: str = "jitviz") -> Callable[..., Any]:
    """A function, at no cost to its calls. If it is gone, only what calls it is refused."""

    def refuse(*_: object, **__: object) -> NoReturn:
        raise refusal(feature, OLDEST, name.replace(":", "."))

    return find(name) or refuse


def refusal(feature: str, since: str, lacking: str) -> VersionError:
    if is_before(since):
        return VersionError(f"{feature} needs PyTorch {since} or later, and this is {release()}")
    return VersionError(
        f"{feature} needs {lacking}, which PyTorch {release()} lacks: "
        f"use PyTorch {since} to {NEWEST_TESTED}, or a newer jitviz"
    )
