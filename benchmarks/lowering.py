"""Lowering and lowered models against plain `torch.onnx.export`, and the cost of a fit."""

import time
from collections.abc import Callable
from functools import partial
from typing import Any

import onnxruntime
import torch
import transformers

import jitviz as jv
from benchmarks import models
from benchmarks.measure import best_times, report
from jitviz.lite.engine import session_options
from jitviz.lowering.ort.quiet import quietly

SENTENCE = "translate English to German: The house is wonderful and the garden is large."


class FirstOutput(torch.nn.Module):
    """Plain export cannot return GPT-2's cache."""

    def __init__(self, model: torch.nn.Module) -> None:
        super().__init__()
        self.model = model

    def forward(self, x: torch.Tensor) -> torch.Tensor:
        return self.model(x)[0]


def plain_session(model: torch.nn.Module, x: torch.Tensor) -> onnxruntime.InferenceSession:
    with quietly("torch", "torch.onnx", "onnxscript"):
        exported = torch.onnx.export(model, (x,), verbose=False)
    options = onnxruntime.SessionOptions()
    options.graph_optimization_level = session_options().graph_optimization_level
    options.intra_op_num_threads = 1
    return onnxruntime.InferenceSession(exported.model_proto.SerializeToString(), options)


def timed(run: Callable[[], Any]) -> tuple[Any, float]:
    """For what takes too long to repeat."""
    start = time.process_time()
    return run(), time.process_time() - start


def against_export(name: str) -> None:
    model, x = FirstOutput(models.load(name)).eval(), models.sample(name)
    low, lowering = timed(partial(jv.lower, jv.trace(model, x), threads=1))
    session, export = timed(partial(plain_session, model, x))
    report(f"Lowering against export and session start: {name}", lowering / export, at_most=1.5)
    plain = partial(session.run, None, {"x": x.numpy()})
    torch.testing.assert_close(low(x).numpy(), plain()[0], rtol=1e-3, atol=1e-3)
    times = best_times({"lowered": partial(low, x), "plain": plain}, rounds=15)
    ratio = times["lowered"] / times["plain"]
    report(f"A lowered call against the exported model's: {name}", ratio, at_most=1.1)


def fit() -> None:
    name = "google/flan-t5-small"
    encoder = transformers.T5EncoderModel.from_pretrained(name).eval()
    batch = dict(transformers.AutoTokenizer.from_pretrained(name)(SENTENCE, return_tensors="pt"))
    low, lowering = timed(
        partial(jv.lower, jv.trace(encoder, kwargs=batch), precision="fp16", threads=1)
    )
    _, comparing = timed(partial(low.compare, **batch))
    _, fitting = timed(partial(low.fit_precision, [jv.Args(**batch)], progress=False))
    what = "fit_precision against a lowering and compare: flan-t5-small"
    report(what, fitting / (lowering + comparing), at_most=3)


def main() -> None:
    torch.set_num_threads(1)
    # Whichever went first would pay for the exporter's imports.
    small, x = torch.nn.Linear(2, 2).eval(), torch.ones(2)
    jv.lower(jv.trace(small, x))
    plain_session(small, x)
    for name in models.MODELS:
        against_export(name)
    fit()


if __name__ == "__main__":
    main()
