"""The vector-Jacobian products of NumPy's ops, written in NumPy.

For a complex array the cotangent is the gradient by its real part plus `1j` times that by its
imaginary part.
"""

from jitviz.capture.numpy.derivatives import elementwise, linalg, structure
from jitviz.capture.numpy.derivatives.table import RULES, Part, Rule

__all__ = ["RULES", "Part", "Rule", "elementwise", "linalg", "structure"]
