"""What a view shows, as plain data. A feed knows nothing of widgets, so any host can read it."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

from jitviz.errors import UsageError

Data = dict[str, Any]


class Feed(ABC):
    """The kernel's half of a view. `version` and `read` run on a background thread."""

    kind: ClassVar[str]  # the key of the view in the front end's registry

    @property
    def running(self) -> bool:
        """Whether the object may change by itself, and so has to be polled."""
        return False

    def version(self) -> object:
        """Something cheap that compares unequal once there is news."""
        return None

    @abstractmethod
    def read(self, cursor: Any = None) -> tuple[Data, Any]:
        """A snapshot, or with a cursor what changed since; and the next cursor.

        A feed that always returns the cursor `None` sends nothing but snapshots.
        """

    def behind(self, cursor: Any) -> bool:
        """Whether the `read` that gave `cursor` left something for the next one."""
        return False

    @abstractmethod
    def summary(self) -> str:
        """One line, for hosts that show only text."""

    def picture(self) -> str | None:
        """A small SVG, for hosts that run no scripts."""
        return None

    def stored(self) -> Data | None:
        """The snapshot that a saved notebook keeps, if it fits."""
        return self.read()[0]

    def overview(self) -> Data | None:
        """A smaller snapshot, kept where `stored` gives none or too much."""
        return None

    def check_selection(self, ids: list[int]) -> None:  # noqa: B027
        """Raise `UsageError` if `ids` cannot be selected."""

    def answer(self, name: str, arguments: Data) -> Any:
        """Serve a view's request with the method `on_<name>`."""
        handler = getattr(self, f"on_{name}", None)
        if handler is None:
            raise UsageError(f"a {self.kind} view has no request {name!r}")
        return handler(**arguments)
