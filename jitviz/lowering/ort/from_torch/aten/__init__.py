"""PyTorch ops that the exporter lacks or gets wrong, in terms of ops that it gets right."""

from importlib import import_module
from pkgutil import iter_modules

for _module in iter_modules(__path__):  # each registers its rules
    import_module(f"{__name__}.{_module.name}")
