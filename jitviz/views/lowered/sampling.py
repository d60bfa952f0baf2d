"""The samples of a method: those that were measured, those in use, and those to choose from."""

from collections.abc import Collection

from jitviz.lowering.core.findings import Accuracy, KeptSamples
from jitviz.views.feed import Data

MOST_LISTED = 40


def state_of(samples: KeptSamples, accuracy: Accuracy) -> Data:
    """Lists at most `MOST_LISTED`: the one in use, if it is only one, and then the worst."""
    kept, errors, in_use = samples.kept.copy(), accuracy.errors.copy(), samples.in_use
    numbers = samples.numbers()
    ranked = sorted(kept, key=lambda key: (in_use != {key}, -errors.get(key, -1)))
    listed = [key for key in ranked[:MOST_LISTED] if key in numbers]
    return {
        "listed": [
            {"key": key, "number": numbers[key], "output": sent(errors.get(key))}
            for key in sorted(listed, key=numbers.__getitem__)
        ],
        "count": len(kept) + len(samples.dropped),
        "measured": len(samples.measured()),
        "inUse": group_of(in_use & kept.keys(), samples),
        "judged": group_of(accuracy.judged, samples),
    }


def group_of(keys: Collection[str], samples: KeptSamples) -> Data:
    number = samples.numbers().get(next(iter(keys))) if len(keys) == 1 else None
    return {"count": len(keys), "number": number}


def words_for(accuracy: Accuracy, samples: KeptSamples) -> str:
    """What the output's error was measured on, as the end of a sentence."""
    group = group_of(accuracy.judged, samples)
    if group["count"] > 1:
        return f" on the worst of {group['count']:,} samples"
    return "" if group["number"] is None else f" on sample {group['number']}"


def sent(error: float | None) -> list[float]:
    """`[]` where nothing was measured, since in JSON null already stands for infinity."""
    return [] if error is None else [error]
