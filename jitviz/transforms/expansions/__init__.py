"""NumPy's functions, each written in simpler ones. Importing a module registers its own."""

from jitviz.transforms.expansions import arithmetic, lookups, products, reductions, shapes, solving
from jitviz.transforms.expansions.symbolic import EXPANSIONS

__all__ = ["EXPANSIONS", "arithmetic", "lookups", "products", "reductions", "shapes", "solving"]
