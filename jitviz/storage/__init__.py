"""Graphs, arrays and literals to and from the parts of a container."""

from jitviz.storage.bundle import COMPRESSED, Packer, Unpacker, graph_from_bytes, graph_to_bytes

__all__ = ["COMPRESSED", "Packer", "Unpacker", "graph_from_bytes", "graph_to_bytes"]
