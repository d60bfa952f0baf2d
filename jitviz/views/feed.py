"""What a view shows, as plain data. A feed knows nothing of widgets, so any host can read it."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar, TypeAlias

from jitviz.errors import JitvizError, UsageError

# Whatever msgspec can write as JSON. The front end's types say what each message holds.
Json: TypeAlias = Any
Data = dict[str, Json]
# A feed's own note of what it has sent. Hosts only hand it back.
Cursor: TypeAlias = Any


def refusal_text(error: BaseException) -> str:
    """What a view is told when its request raised."""
    return str(error) if isinstance(error, JitvizError) else repr(error)


class Feed(ABC):
    """The kernel's half of a view. `version` and `read` run on a background thread."""

    kind: ClassVar[str]  # the key of the view in the front end's registry

    @property
    def running(self) -> bool:
        """Whether the object may change by itself, and so has to be polled."""
        return False

    @property
    def is_large(self) -> bool:
        """Whether a cell would be felt to wait for its last update and its picture."""
        return False

    def version(self) -> object:
        """Something cheap that compares unequal once there is news."""
        return None

    @abstractmethod
    def read(self, cursor: Cursor = None) -> tuple[Data, Cursor]:
        """A snapshot, or with a cursor what changed since; and the next cursor.

        A feed that always returns the cursor `None` sends nothing but snapshots.
        """

    def has_restarted(self, cursor: Cursor) -> bool:
        """Whether what was sent up to `cursor` no longer holds, so that a snapshot is due."""
        return False

    def behind(self, cursor: Cursor) -> bool:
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

    def answer(self, name: str, arguments: Data) -> Json:
        """Serve a view's request with the method `on_<name>`."""
        handler = getattr(self, f"on_{name}", None)
        if handler is None:
            raise UsageError(f"a {self.kind} view has no request {name!r}")
        return handler(**arguments)
