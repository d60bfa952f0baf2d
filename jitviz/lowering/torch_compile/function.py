"""`jv.inspect_compiled`, and the `CompiledFunction` that it gives."""

from __future__ import annotations

import math
from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING, Any, NoReturn

from jitviz.analysis.frames import frame_of
from jitviz.capture.function import call_of
from jitviz.capture.sample import Args
from jitviz.display import Displayable
from jitviz.errors import UsageError, require
from jitviz.lowering.core.findings import Remark
from jitviz.lowering.debug import frames
from jitviz.lowering.debug.info import BackendDebugInfo, info_of

if TYPE_CHECKING:
    import pandas as pd

    from jitviz.lowering.torch_compile.inspection import Inspection
    from jitviz.traces.trace import Trace

_SINCE = "2.13"  # the release whose private names it was written against


def inspect_compiled(
    fn: Callable[..., Any],
    args: Any = (),
    kwargs: Mapping[str, Any] | None = None,
    *,
    backward: bool = False,
    **options: Any,
) -> CompiledFunction:
    """Run `torch.compile(fn, **options)` on the sample, and link its kernels to their lines.

    If `fn` is compiled already, it keeps its own options. `backward` also compiles and runs the
    gradient of the result. The call's effects, such as an optimiser's step, happen once.

    >>> import torch
    >>> c = jv.inspect_compiled(lambda x: x.sin() + 1, torch.ones(2), backend="eager")
    >>> c.debug_info.to_frame().fate.tolist()
    ['input', 'kernel', 'kernel']
    """
    call = call_of("jv.inspect_compiled", fn, args, kwargs)
    require("torch", "torch")
    return CompiledFunction(_inspection_class()(fn, call, backward, options))


def _inspection_class() -> type[Inspection]:
    """It needs the private names of Dynamo and Inductor, which take seconds to load."""
    from jitviz.dialects.torch.releases import is_before, refusal

    if is_before(_SINCE):
        raise refusal("jv.inspect_compiled", _SINCE, "")
    try:
        from jitviz.lowering.torch_compile.inspection import Inspection
        from jitviz.lowering.torch_compile.subject import hooks

        for owner, name, _ in hooks():
            getattr(owner, name)
    except (ImportError, AttributeError) as error:
        raise refusal("jv.inspect_compiled", _SINCE, f"a private name ({error})") from error
    return Inspection


class CompiledFunction(Displayable):
    """Made by `jv.inspect_compiled`. Call it like the original."""

    def __init__(self, inspection: Inspection) -> None:
        self._inspection = inspection
        self._table = inspection.table
        self._info = info_of(inspection.table)

    def __call__(self, /, *args: object, **kwargs: object) -> Any:
        return self._inspection.subject(Args(*args, **kwargs))

    @property
    def trace(self) -> Trace:
        """The eager trace of the same call. Its node ids are the handles."""
        return self._inspection.trace

    @property
    def debug_info(self) -> BackendDebugInfo:
        return self._info

    def kernels(self) -> pd.DataFrame:
        """What ran, in order, with its `graph`, its `stage` and its generated `code`.

        >>> import torch
        >>> jv.inspect_compiled(torch.sin, torch.ones(2), backend="eager").kernels().handles[0]
        (1,)
        """
        frame = self._with_origin(frames.kernels(self._table))
        code = [self._inspection.compiled.code[name] for name in frame["kernel"]]
        return frame.assign(code=[item.text for item in code], match=[item.match for item in code])

    def graph_breaks(self) -> pd.DataFrame:
        """Where Dynamo ended a graph early, with its reasons.

        >>> import torch
        >>> c = jv.inspect_compiled(lambda x: -x if x.sum() else x, torch.ones(2), backend="eager")
        >>> len(c.graph_breaks())
        1
        """
        rows = [
            (0, site.function, reason, site.file, site.line, own and own.file, own and own.line)
            for reason, site, own in self._inspection.compiled.breaks
        ]
        columns = ("step", "function", "reason", "file", "line", "user_file", "user_line")
        return frame_of(rows, columns, step="int64")

    def compare(self, /, *args: object, **kwargs: object) -> pd.DataFrame:
        """Each compiled op against eager PyTorch, in running order. The call leaves no effects.

        `error` is the relative L2 error as it has accumulated, and `own_error` is what the op adds
        on equal inputs. `nearer` says which side is nearer a float64 run. Where `random` is set,
        the two sides drew different numbers, and there is no error to give.

        >>> import torch
        >>> x = torch.ones(2)
        >>> jv.inspect_compiled(torch.sin, x, backend="eager").compare(x).error.tolist()
        [0.0]
        """
        self._inspection.compare(Args(*args, **kwargs))
        frame, found = frames.comparison(self._table, "forward"), self._table.findings.of("forward")
        handles, kernels = frame["handle"], self._table.kernels
        shares = self._inspection.shares
        frame["kernel"] = [kernels[shares[h][-1]].name if h in shares else None for h in handles]
        remarks = frame_of(
            [found.remarks[handle] for handle in handles], Remark._fields, random="bool"
        )
        frame = frame.join(remarks)
        frame.attrs["output_error"] = math.nan if found.output_error is None else found.output_error
        return frame

    def profile(self, /, *args: object, **kwargs: object) -> pd.DataFrame:
        """Each kernel's `time_us`, beside the `eager_us` of the ops that it replaced.

        The call is made several times, and leaves no effects.

        >>> import torch
        >>> x = torch.ones(2)
        >>> jv.inspect_compiled(torch.sin, x, backend="eager").profile(x).kernel.tolist()
        ['eager_0']
        """
        self._inspection.profile(Args(*args, **kwargs))
        findings, kernels = self._table.findings, self._table.kernels
        frame = frames.times(
            self._table, [(k, findings.times.get(k.name, math.nan)) for k in kernels]
        )
        eager = [findings.eager_times.get(kernel.name, math.nan) for kernel in kernels]
        frame.insert(frame.columns.get_loc("time_us") + 1, "eager_us", eager)  # type: ignore[arg-type, operator]
        return self._with_origin(frame)

    def debug(self, /, *args: object, **kwargs: object) -> NoReturn:
        """Refused, since Inductor's kernels cannot be run one at a time.

        >>> import torch
        >>> jv.inspect_compiled(torch.sin, torch.ones(2), backend="eager").debug(torch.ones(2))
        Traceback (most recent call last):
        jitviz.errors.UsageError: torch.compile cannot run its kernels one at a time...
        """
        raise UsageError(
            "torch.compile cannot run its kernels one at a time. compare(...) gives each one's "
            "error, and trace.value(handle) each eager value."
        )

    def _with_origin(self, frame: pd.DataFrame) -> pd.DataFrame:
        code = [self._inspection.compiled.code[name] for name in frame["kernel"]]
        return frame.assign(
            graph=[item.graph for item in code], stage=[item.stage for item in code]
        )

    def __repr__(self) -> str:
        inspection, fates = self._inspection, self._table.fates.items()
        nodes = [self._table.node(handle) for handle, fate in fates if fate == "eager"]
        eager = sum(not (node.is_view and node.outputs) for node in nodes)
        counts = {
            "graph": inspection.graph_count,
            "graph break": len(inspection.compiled.breaks),
            "kernel": len(self._table.kernels),
            "eager op": eager,
        }
        if missing := inspection.compiled.missing:
            counts["unmatched op"] = len(missing)
        facts = ", ".join(f"{count:,} {noun}{'s' * (count != 1)}" for noun, count in counts.items())
        return f"<CompiledFunction {self._table.type_name}: {facts}>"


def inspection_of(function: CompiledFunction) -> Inspection:
    return function._inspection
