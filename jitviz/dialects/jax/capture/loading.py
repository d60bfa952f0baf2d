"""`jv.load` of a jaxpr."""

from inspect import Signature
from typing import Any

from jax.extend.core import ClosedJaxpr

from jitviz.dialects.jax.arrays import is_array_type, unseen
from jitviz.dialects.jax.capture.calls import Place
from jitviz.dialects.jax.capture.emitter import Context, Emitter
from jitviz.dialects.jax.capture.sinks import GraphSink
from jitviz.errors import UsageError
from jitviz.ir import Graph
from jitviz.ir.tree import parameter_named


def graph_of(program: Any) -> Graph:
    """It takes the jaxpr's inputs in order, and gives its one result or a tuple of them."""
    jaxpr = program.jaxpr if isinstance(program, ClosedJaxpr) else program
    variables = jaxpr.invars if jaxpr is not program else [*jaxpr.constvars, *jaxpr.invars]
    if not all(is_array_type(item.aval) for item in (*variables, *jaxpr.outvars)):
        raise UsageError("this jaxpr takes or gives what is no array, such as a mutable reference")
    known = jaxpr.debug_info.arg_names or ()
    is_named = len({*filter(None, known)}) == len(variables)
    labels = known if is_named else [f"input{at}" for at in range(len(variables))]
    sink, emitter = GraphSink(jaxpr.debug_info.func_name), Emitter(lambda _: (), has_root=True)
    inputs = [sink.input(item.aval, label) for item, label in zip(variables, labels, strict=True)]
    with unseen():
        atoms = emitter.jaxpr(program, inputs, Context(sink))
        results = [emitter.value_of(atom, sink, Place(sink.calls.root, None)) for atom in atoms]
    graph = sink.finish(results)
    graph.result = results[0] if len(results) == 1 else graph.result
    graph.arguments = dict(zip(labels, inputs, strict=True))
    graph.signature = Signature(list(map(parameter_named, labels)))
    return graph
