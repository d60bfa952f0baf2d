"""The ways in which a remote call fails, besides a back end's own."""

from numbers import Real

from jitviz.errors import BackendError, FormatError, JitvizError, ReplayError, UsageError


class ClusterError(JitvizError, ConnectionError):
    """The cluster is closed or cannot be reached, or its workers died."""


class CallTimeout(JitvizError, TimeoutError):
    """A call gave no reply within its time-out, and was cancelled."""


class TargetError(FormatError, UsageError):
    """A call names something that a message may not."""


class RemoteReplayError(BackendError, ReplayError):
    """A deployed graph does not hold for these inputs."""

    def __str__(self) -> str:
        # Only a lowered module's handles can be symbolicated.
        return super().__str__() if self._module_id else self.args[0]


def check_timeout(timeout: object) -> None:
    if not isinstance(timeout, Real) or not float(timeout) >= 0:
        raise UsageError(f"a timeout is a number of seconds, not {timeout!r}")
