"""Graphs, arrays and literals to and from the parts of a container."""

# ruff: noqa: F401
from jitviz.storage.packer import COMPRESSED, Packer
from jitviz.storage.unpacker import Unpacker
