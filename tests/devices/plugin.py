"""`pytest --device NAME` runs tests with that device as PyTorch's default."""

from tests.devices.suite import CPU_ONLY, STANDIN


def use(device):
    import torch

    from tests.devices import standin

    if device == STANDIN:
        standin.install()
    torch.set_default_device(device)


def applies(item, device):
    if item.get_closest_marker("standin"):
        return device == STANDIN
    return not any(part in item.nodeid for part in CPU_ONLY)
