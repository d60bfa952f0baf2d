"""What a watch found, in words: has the loop settled, and what keeps it from settling."""

import re
from collections.abc import Hashable, Iterable, Sequence
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from jitviz.ir import Frame, Origin
from jitviz.ir.files import origin_of, source_file
from jitviz.trie.walker import MARK_HINT
from jitviz.trie.watch.branches import line_of
from jitviz.trie.watch.compile_log import CompileEvent, Fallback
from jitviz.trie.watch.differences import RECOMPILE
from jitviz.trie.watch.divergence import Divergence, place_of
from jitviz.trie.watch.stepper import ChangingFloat, Stepper

# While a first step is shorter than this, it may well be one step.
_SUSPECT_OPS = 20_000
_LONGEST_CYCLE = 256
_STEPS_LISTED = 5
_INSPECT = "jv.inspect_compiled(fn, args) shows the graphs between the breaks, and their kernels."
_GUARD = re.compile(r" (==|!=|<=?|>=?) | is (not )?None$|^(not )?___")


class Stability(NamedTuple):
    # "fell back", "unmarked", "warming up", "settled", "unsettled" or "never settles";
    # and with `nonfinite="raise"`, "stopped", "unchecked" or "not finite"
    state: str
    text: str


class Finding(NamedTuple):
    """One cause, with all its repeats. The text tells of the last."""

    cause: str
    steps: list[int]
    text: str
    mend: str
    site: Frame | None
    node: int | None = None

    def __str__(self) -> str:
        mend = f"\n    {self.mend}" if self.mend else ""
        return f"{list_steps(self.steps)}, {self.cause}: {self.text}{mend}"


def list_steps(steps: Sequence[int]) -> str:
    if len(steps) == 1:
        return f"step {steps[0]}"
    if len(steps) > 2 and steps[-1] - steps[0] == len(steps) - 1:
        return f"steps {steps[0]} to {steps[-1]}"
    if len(steps) <= _STEPS_LISTED:
        return f"steps {', '.join(map(str, steps))}"
    return f"{len(steps):,} steps from {steps[0]} to {steps[-1]}"


def verdict(stepper: Stepper, running: bool) -> Stability:
    training = stepper.training
    if training and training.failure:
        return Stability("stopped", f"Stopped. {str(training.failure).splitlines()[0]}.")
    found = _stability(stepper, running)
    if training is None or (running and not training.checked):
        return found
    if not training.checked:
        return Stability("unchecked", f"{training.summary()} {found.text}")
    concerns = [
        f"{text}{f' This came in {steps:,} updates.' * (steps > 1)}"
        for text, steps in list(training.concerns.values())
    ]
    text = " ".join([*concerns, training.summary(), found.text])
    return Stability("not finite" if concerns else found.state, text)


def _stability(stepper: Stepper, running: bool) -> Stability:
    log, count = stepper.log, len(stepper.log)
    if fallbacks := list(stepper.compiles.fallbacks.values()):
        events = [fallback.event for fallback in fallbacks]
        names = ", ".join(dict.fromkeys(f"{e.function} ({line_of(e.site)})" for e in events))
        whys = ("failed" if item.error else "reached its recompile limit" for item in fallbacks)
        why = " or ".join(dict.fromkeys(whys))
        return Stability("fell back", f"torch.compile {why}, and fell back to eager for {names}.")
    if not stepper.marked and (stepper.ops > _SUSPECT_OPS or not running):
        return Stability("unmarked", f"No step was marked. {MARK_HINT}")
    if count < 2:
        return Stability("warming up", "There are too few steps to compare.")
    changed = set(np.flatnonzero(log.new[:count]).tolist())
    compiles = [*stepper.compiles.first_compiles, *stepper.compiles.recompiles]
    new = sorted(changed | {event.step for event in compiles if event.step < count} | {0})
    calm = count - 1 - new[-1]  # steps since the last new one
    warm = next(index for index, step in enumerate([*new, -1]) if step != index)
    if len(new) > min(warm, 2) + 2 and calm < 2 * max(b - a for a, b in pairwise(new[-3:])) - 1:
        if len(new) == count:
            return Stability("never settles", "The loop never settles: every step is new.")
        share = f"{len(new):,} of {count:,} steps are new"
        return Stability("never settles", f"The loop never settles: {share}, and more keep coming.")
    if len(new) == count:
        return Stability("warming up", "Every step so far is new, which may still be warm-up.")
    story = f"Warm-up took {list_steps(new[:warm])}."
    if later := new[warm:]:
        story += f" Later, {list_steps(later)} {'was' if len(later) == 1 else 'were'} new."
    if not calm:
        return Stability("unsettled", f"{story} The loop has not settled since.")
    groups = [divergence.group for divergence in stepper.divergences[-2:]]
    has_repeated = len(groups) == 2 and groups[0] == groups[1]
    if len(later) > 1 and calm < later[-1] - later[-2] and has_repeated:
        return Stability("unsettled", f"{story} One cause has come twice, and may come again.")
    starts = [max(start, count - 4 * _LONGEST_CYCLE) for start in (0, warm, new[-1], new[-1] + 1)]
    pattern = _pattern(log.ends[start:count] for start in dict.fromkeys(starts))
    return Stability("settled", f"{story} From step {new[-1] + 1} on, {pattern}.")


def _pattern(stretches: Iterable[Sequence[int]]) -> str:
    """The pattern in the first of these stretches of steps' ends that has one."""
    for recent in map(np.array, stretches):
        runs = np.unique(recent, return_counts=True)[1]
        if len(runs) == 1:
            return "the loop is settled on one path"
        # A path that has run once is no part of a cycle.
        periods = range(2, min(len(recent) * 2 // 3, _LONGEST_CYCLE) + 1) if runs.min() > 1 else ()
        for period in periods:
            if np.array_equal(recent[period:], recent[:-period]):
                paths = f"over {len(runs)} known paths"
                return f"the loop is settled in a cycle of {period} steps, {paths}"
    return "the loop is settled on known paths"


def divergence_findings(divergences: Iterable[Divergence]) -> list[Finding]:
    groups: dict[Hashable, list[Divergence]] = {}
    for divergence in divergences:
        groups.setdefault(divergence.group, []).append(divergence)
    findings = []
    for repeats in groups.values():
        last, steps = repeats[-1], [divergence.step for divergence in repeats]
        site = (last.stack.user_site or last.stack.site) if last.stack else None
        findings.append(Finding(last.cause, steps, last.detail, last.mend, site, last.node))
    return findings


def short_reason(event: CompileEvent) -> str:
    """The reason's first line, with the line that read the guarded value where Dynamo has it."""
    first, _, rest = event.reason.partition("\n")
    reason = " ".join(first.partition("  # ")[0].split())
    if _GUARD.search(reason) and "mismatch" not in reason:
        reason = f"`{reason}` no longer holds"  # Dynamo quotes the guard that failed
    reads = re.findall(r'File "(.*)", line (\d+)', rest.partition("User stack trace:")[2])
    for path, line in reversed(reads):
        if origin_of(path) is Origin.USER:
            return f"{reason}, read at {source_file(path).title}:{line}"
    return reason


def _where(event: CompileEvent) -> str:
    called = f" (from {line_of(event.caller)})" if event.caller else ""
    return f"{event.function}, at {line_of(event.site)}{called}"


def compile_findings(cause: str, events: list[CompileEvent], after: int = 0) -> list[Finding]:
    """One for each function and kind of reason: sizes 4 and 5 are one kind, and a dtype another."""
    groups: dict[Hashable, list[CompileEvent]] = {}
    for event in [event for event in events.copy() if event.step >= after]:
        kind = re.sub(r"[\d.]+|(?<=== )'[^']*'", "", short_reason(event))
        groups.setdefault((event.site.file, event.site.line, kind), []).append(event)
    findings = []
    for repeats in groups.values():
        last, steps = repeats[-1], list(dict.fromkeys(event.step for event in repeats))
        times = f"; {len(repeats):,} times" if len(repeats) > len(steps) else ""
        outside = "" if last.in_step else f"; outside the steps, before step {last.step}"
        reason = short_reason(last) or "compiled for the first time"
        text = f"{_where(last)}: {reason}{times}{outside}"
        findings.append(Finding(cause, steps, text, "", last.site))
    return findings


def fallback_finding(fallback: Fallback) -> Finding:
    event, count = fallback.event, fallback.graphs
    if fallback.error:
        text = f"{_where(event)}: {fallback.error}; it runs eagerly"
        mend = "Turn torch._dynamo.config.suppress_errors off to see the whole error."
        return Finding("compile error", list(fallback.steps), text, mend, event.site)
    graphs = f"none of its {count:,} graphs" if count > 1 else "no graph"
    reached = fallback.limit or "its limit before this watch"
    text = f"{_where(event)}: reached {reached}; a call that fits {graphs} runs eagerly"
    if event.reason:
        text += f"; first because {short_reason(event)}"
    name = "torch._dynamo.config." + (fallback.limit.partition(" ")[0] or "recompile_limit")
    mend = f"Remove the cause of its recompiles, or raise {name} and call torch.compiler.reset()."
    return Finding("recompile limit", list(fallback.steps), text, mend, event.site)


def float_note(change: ChangingFloat) -> str:
    times = f"{change.steps:,} steps" if change.steps > 1 else f"step {change.last_step}"
    texts = ((f"{change.was:.{digits}g}", f"{change.now:.{digits}g}") for digits in range(6, 18))
    was, now = next((pair for pair in texts if pair[0] != pair[1]), (change.was, change.now))
    return f"{change.argument} changed in {times}, last from {was} to {now}{place_of(change.stack)}"


FLOAT_ADVICE = (
    "These Python floats cause no miss here, but a compiler that bakes them in compiles again "
    "for each value. Keep them in tensors, such as a tensor learning rate."
)


def findings_of(stepper: Stepper, after: int = 0) -> list[Finding]:
    """Why the loop is not stable from step `after` on, the worst first."""
    log = stepper.compiles
    fallbacks = [item for item in list(log.fallbacks.values()) if item.steps]
    # A divergence that a recompile caused is told once, by the recompile.
    told = {event.step for event in list(log.recompiles)}.union(*(item.steps for item in fallbacks))
    divergences = (item for item in list(stepper.divergences) if item.step >= after)
    untold = (item for item in divergences if item.cause != RECOMPILE or item.step not in told)
    findings = [*map(fallback_finding, fallbacks), *divergence_findings(untold)]
    findings += compile_findings(RECOMPILE, log.recompiles, after)
    return findings + compile_findings("compile", log.first_compiles, max(after, 1))


def all_findings(stepper: Stepper) -> list[Finding]:
    breaks = compile_findings("graph break", stepper.compiles.graph_breaks)
    breaks[-1:] = [last._replace(mend=_INSPECT) for last in breaks[-1:]]
    return findings_of(stepper) + breaks


def report(stepper: Stepper) -> str:
    log, cache = stepper.log, stepper.cache
    hits, misses = stepper.totals()
    counts = ((len(log), "step", "s"), (hits, "hit", "s"), (misses, "miss", "es"))
    head = ", ".join(f"{count:,} {noun}{ending * (count != 1)}" for count, noun, ending in counts)
    evicted = f", {cache.evicted:,} nodes evicted" if cache.evicted else ""
    lines = [f"{head}{evicted}. {verdict(stepper, stepper.running).text}"]
    lines += [f"  {finding}" for finding in all_findings(stepper)]
    if changing := list(stepper.changing.values()):
        lines += [FLOAT_ADVICE, *(f"  {float_note(change)}" for change in changing)]
    return "\n".join(lines)
