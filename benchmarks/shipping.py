"""MiniLM as an int8-dynamic file, beside ONNX Runtime's `quantize_dynamic` of a plain export.

The sentences are from Python's language reference, as `pydoc` holds it. A fit sees some, and every
figure is from others.
"""

import logging
import random
import re
import time
from functools import partial
from pathlib import Path
from pydoc_data.topics import topics
from tempfile import TemporaryDirectory

import numpy as np
import onnxruntime
import torch
import transformers
from onnxruntime.quantization import quantize_dynamic

import jitviz as jv
from benchmarks.measure import best_times, report
from jitviz.lowering.ort.quiet import quietly

NAME = "sentence-transformers/all-MiniLM-L6-v2"
FITTED, HELD_OUT, BATCH = 64, 256, 16
COSINE = 0.995
AXES = {name: {0: "batch", 1: "length"} for name in ("ids", "mask")}

Batch = tuple[torch.Tensor, torch.Tensor]
Workloads = dict[str, list[Batch]]  # the same sentences, batched in several ways


class Encoder(torch.nn.Module):
    def __init__(self) -> None:
        super().__init__()
        self.model = transformers.AutoModel.from_pretrained(NAME)

    def forward(self, ids: torch.Tensor, mask: torch.Tensor) -> torch.Tensor:
        states = self.model(input_ids=ids, attention_mask=mask).last_hidden_state
        return torch.nn.functional.normalize((states * mask[..., None]).sum(1), dim=-1)


def sentences() -> list[str]:
    text = " ".join(" ".join(topics.values()).split())
    plain = re.compile(r"[A-Z][a-z]*( [A-Za-z,-]+){4,40}\.")
    found = sorted(set(filter(plain.fullmatch, re.split(r"(?<=\.) ", text))))
    return random.Random(0).sample(found, FITTED + HELD_OUT)


def batches(texts: list[str], size: int) -> list[Batch]:
    encode = partial(transformers.AutoTokenizer.from_pretrained(NAME), return_tensors="pt")
    found = [encode(texts[at : at + size], padding=True) for at in range(0, len(texts), size)]
    return [(batch["input_ids"], batch["attention_mask"]) for batch in found]


def cosine_distance(got: torch.Tensor, want: torch.Tensor) -> float:
    return float(1 - torch.cosine_similarity(got, want).min())


class Shipped:
    """A file in a default session, on one thread."""

    def __init__(self, path: Path) -> None:
        options = onnxruntime.SessionOptions()
        options.intra_op_num_threads = 1
        self.session = onnxruntime.InferenceSession(path, options)
        self.megabytes = path.stat().st_size / 1e6

    def embed(self, given: list[Batch]) -> np.ndarray:
        feeds = [{"ids": ids.numpy(), "mask": mask.numpy()} for ids, mask in given]
        return np.concatenate([self.session.run(None, feed)[0] for feed in feeds])


def their_file(model: Encoder, sample: Batch, folder: Path) -> Shipped:
    with quietly("torch", "torch.onnx", "onnxscript"):
        exported = torch.onnx.export(model, sample, dynamic_shapes=AXES, verbose=False)
    proto = exported.model_proto
    del proto.graph.value_info[:]  # the quantiser transposes weights, and trips on their old shapes
    (folder / "plain.onnx").write_bytes(proto.SerializeToString())
    logging.disable(logging.WARNING)
    quantize_dynamic(folder / "plain.onnx", folder / "theirs.onnx")
    logging.disable(logging.NOTSET)
    return Shipped(folder / "theirs.onnx")


def our_file(low: jv.LoweredModule, path: Path) -> Shipped:
    low.to_onnx(path)
    return Shipped(path)


def worst_cosine(name: str, file: Shipped, workloads: Workloads, wanted: np.ndarray) -> float:
    cosines = np.concatenate([(file.embed(given) * wanted).sum(1) for given in workloads.values()])
    worst, mean = cosines.min(), cosines.mean()
    print(f"{name}: {file.megabytes:.2f} MB, worst cosine {worst:.4f}, mean {mean:.4f}", flush=True)
    return float(worst)


def report_costs(
    name: str, ours: Shipped, theirs: Shipped, workloads: Workloads, limit: float | None = None
) -> None:
    what = f"{name} against quantize_dynamic"
    report(f"{what}: size", ours.megabytes / theirs.megabytes, at_most=limit)
    for workload, given in workloads.items():
        some = given[: len(given) // 8]
        best = best_times(
            {"ours": partial(ours.embed, some), "theirs": partial(theirs.embed, some)}
        )
        report(f"{what}: time, {workload}", best["ours"] / best["theirs"], at_most=limit)


def main() -> None:
    torch.set_num_threads(1)
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    model, texts = Encoder().eval().requires_grad_(False), sentences()
    for_fit, padded = batches(texts[:FITTED], BATCH), batches(texts[FITTED:], BATCH)
    single = batches(texts[FITTED:], 1)
    workloads = {"single sentences": single, f"batches of {BATCH}": padded}
    wanted = torch.cat([model(*batch) for batch in padded]).numpy()
    low = jv.lower(jv.trace(model, single[0]), precision="int8-dynamic", dynamic=AXES, threads=1)
    with TemporaryDirectory() as folder:
        theirs = their_file(model, padded[0], Path(folder))
        ours = our_file(low, Path(folder, "ours.onnx"))
        their_error = 1 - worst_cosine("quantize_dynamic", theirs, workloads, wanted)
        ratio = (1 - worst_cosine("int8-dynamic", ours, workloads, wanted)) / their_error
        report("int8-dynamic against quantize_dynamic: 1 - worst cosine", ratio, at_most=1)
        report_costs("int8-dynamic", ours, theirs, workloads, limit=1.05)
        name, start = f"Fitted to {COSINE}", time.process_time()
        fitted = low.fit_precision(for_fit, 1 - COSINE, metric=cosine_distance, progress=False)
        report(f"{name}: the search", time.process_time() - start, unit=" s")
        ours = our_file(fitted, Path(folder, "fitted.onnx"))
        worst_cosine(name, ours, workloads, wanted)
        report_costs(name, ours, theirs, workloads)


if __name__ == "__main__":
    main()
