"""Small programs with dynamic axes, and their inputs."""

import numpy as np
import onnxruntime
import torch
import transformers
from torch.nn import functional

from tests.lowering.models import seeded

AXES = {0: "batch", 1: "length"}


def bert():
    sizes = {"hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 32}
    config = transformers.BertConfig(vocab_size=50, num_hidden_layers=1, **sizes)
    return seeded(lambda: transformers.BertModel(config))


def gpt2():
    config = transformers.GPT2Config(vocab_size=50, n_embd=16, n_layer=2, n_head=2)
    return seeded(lambda: transformers.GPT2LMHeadModel(config))


def pooling(model):
    def embed(ids, mask):
        hidden = model(input_ids=ids, attention_mask=mask).last_hidden_state
        weights = mask[..., None].float()
        return functional.normalize((hidden * weights).sum(1) / weights.sum(1), dim=-1)

    return embed


def padded(*lengths):
    """Ids and their mask, for sentences of these lengths."""
    mask = (torch.arange(max(lengths)) < torch.tensor(lengths)[:, None]).long()
    generator = torch.Generator().manual_seed(sum(lengths))
    return torch.randint(1, 50, mask.shape, generator=generator) * mask, mask


def run_file(path, **feeds):
    session = onnxruntime.InferenceSession(path)
    return session.run(None, {name: np.asarray(array) for name, array in feeds.items()})


def decode_with_file(path, model, prompt, mask, steps):
    """Greedy decoding from an empty past, by ONNX Runtime alone. Gives each step's last logits."""
    session, config = onnxruntime.InferenceSession(path), model.config
    names = [item.name for item in session.get_inputs() if "layers" in item.name]
    empty = np.zeros((len(prompt), config.n_head, 0, config.n_embd // config.n_head), np.float32)
    past, ids, mask, found = [empty] * len(names), prompt.numpy(), mask.numpy(), []
    for _ in range(steps):
        feeds = {"input_ids": ids, "attention_mask": mask, **dict(zip(names, past, strict=True))}
        logits, *past = session.run(None, feeds)
        found.append(logits[:, -1])
        ids = found[-1].argmax(-1)[:, None]
        mask = np.concatenate([mask, np.ones_like(ids)], 1)
    return found


def decode_without_cache(model, ids, mask, steps):
    found = []
    for _ in range(steps):
        found.append(model(ids, attention_mask=mask).logits[:, -1].detach())
        token = found[-1].argmax(-1, keepdim=True)
        ids, mask = torch.cat([ids, token], 1), torch.cat([mask, torch.ones_like(token)], 1)
    return found


def decoding_step(model):
    """A sample with one token after four, and the `dynamic` for it."""
    ids = torch.arange(1, 6)[None]
    with torch.no_grad():
        cache = model(ids[:, :4]).cache
    sample = {"input_ids": ids[:, 4:], "attention_mask": torch.ones_like(ids), "cache": cache}
    mask = {0: "batch", 1: "past + length"}
    return sample, {"input_ids": AXES, "attention_mask": mask, "cache": {0: "batch", 2: "past"}}
