"""`jv.watch(nonfinite="raise")`: its cost beside `detect_anomaly`, and its memory."""

import time
import warnings
from contextlib import nullcontext
from functools import partial

import torch
import transformers

import jitviz as jv
from benchmarks.measure import report
from benchmarks.watch import STEPS, growth

WAYS = {
    "eager": nullcontext,
    "watch": partial(jv.watch, nonfinite="raise"),
    "anomaly": torch.autograd.detect_anomaly,
}


def minilm() -> torch.nn.Module:
    """all-MiniLM-L6-v2's architecture. What a step costs does not depend on the weights."""
    sizes = {"hidden_size": 384, "num_hidden_layers": 6, "intermediate_size": 1536}
    config = transformers.BertConfig(num_attention_heads=12, **sizes)
    return transformers.BertForSequenceClassification(config)


def tiny_llama() -> torch.nn.Module:
    sizes = {"hidden_size": 64, "num_hidden_layers": 2, "intermediate_size": 128}
    config = transformers.LlamaConfig(vocab_size=1000, num_attention_heads=4, **sizes)
    return transformers.LlamaForCausalLM(config)


def ratios(model: torch.nn.Module, batch: dict[str, torch.Tensor], steps: int) -> dict[str, float]:
    """Each way's quickest step over eager's. The ways take turns."""
    optimizer = torch.optim.AdamW(model.train().parameters(), lr=1e-5)
    best = dict.fromkeys(WAYS, float("inf"))
    for name in [*WAYS] * 2:
        with warnings.catch_warnings(action="ignore"), WAYS[name]():
            for _ in range(steps):
                start = time.process_time()
                optimizer.zero_grad()
                model(**batch).loss.backward()
                optimizer.step()
                best[name] = min(best[name], time.process_time() - start)
    return {name: seconds / best["eager"] for name, seconds in best.items()}


def costs() -> None:
    torch.set_num_threads(1)
    tokens = torch.randint(1000, (8, 64))
    found = ratios(minilm(), {"input_ids": tokens, "labels": tokens[:, 0] % 2}, steps=4)
    report("A MiniLM training step under the watch, against eager", found["watch"], at_most=1.25)
    report("The same under detect_anomaly", found["anomaly"])
    tokens = torch.randint(1000, (2, 16))
    found = ratios(tiny_llama(), {"input_ids": tokens, "labels": tokens}, steps=15)
    limit = round(found["anomaly"], 2)
    report("A tiny Llama's step under the watch, against eager", found["watch"], at_most=limit)
    report("The same under detect_anomaly", found["anomaly"])


def main() -> None:
    costs()
    net, batch = torch.nn.Linear(4, 2), torch.randn(8, 4)
    optimizer = torch.optim.SGD(net.parameters(), lr=0.01)

    def step() -> None:
        optimizer.zero_grad()
        net(batch).square().mean().backward()
        optimizer.step()

    with jv.watch(nonfinite="raise"):
        # A row of the steps table is 33 bytes, and up to 1,024 rows of norms fill up meanwhile.
        report(f"Memory that a step adds, over {STEPS:,}", growth(step), at_most=70, unit=" B")


if __name__ == "__main__":
    main()
