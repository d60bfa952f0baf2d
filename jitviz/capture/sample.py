"""A sample: the input of one call."""

from typing import Any


class Args:
    """A sample with keyword arguments: `jv.Args(x, mask=mask)`.

    >>> jv.trace(np.sum, jv.Args(np.ones((2, 3)), axis=0)).result
    array([2., 2., 2.])
    """

    def __init__(self, /, *args: Any, **kwargs: Any) -> None:
        self.args = args
        self.kwargs = kwargs

    def __repr__(self) -> str:
        named = [f"{name}={item!r}" for name, item in self.kwargs.items()]
        return f"Args({', '.join([*map(repr, self.args), *named])})"


def as_call(sample: object) -> Args:
    """A tuple is the argument list. Anything else, a dict or list too, is one argument."""
    if isinstance(sample, Args):
        return sample
    return Args(*sample) if isinstance(sample, tuple) else Args(sample)
