"""The pretrained models that benchmarks and tests share: one 224 x 224 image, or 64 tokens."""

import torch
import transformers

MODELS = {
    "ResNet-50": (transformers.AutoModelForImageClassification, "microsoft/resnet-50"),
    "DistilBERT": (transformers.AutoModel, "distilbert/distilbert-base-uncased"),
    "GPT-2": (transformers.AutoModelForCausalLM, "openai-community/gpt2"),
}


def load(name: str) -> torch.nn.Module:
    transformers.logging.set_verbosity_error()
    transformers.logging.disable_progress_bar()
    loader, repository = MODELS[name]
    return loader.from_pretrained(repository).eval()


def sample(name: str, seed: int = 0) -> torch.Tensor:
    generator = torch.Generator().manual_seed(seed)
    if name == "ResNet-50":
        return torch.randn(1, 3, 224, 224, generator=generator)
    return torch.randint(1000, 20000, (1, 64), generator=generator)
