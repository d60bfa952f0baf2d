"""The vector-Jacobian products of NumPy's ops, written in NumPy.

For a complex array the cotangent is the gradient by its real part plus `1j` times that by its
imaginary part.
"""

from jitviz.transforms.derivatives import elementwise, linalg, structure
from jitviz.transforms.derivatives.table import RULES, Derivative, IndexedShare

__all__ = ["RULES", "Derivative", "IndexedShare", "elementwise", "linalg", "structure"]
