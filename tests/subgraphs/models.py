"""Small ONNX models with control flow. Importing this imports no test tool."""

import numpy as np
import onnx.parser


def parse(text, opset=17):
    return onnx.parser.parse_model(f'<ir_version: 10, opset_import: ["": {opset}]>\n{text}')


def merged(activation="Relu"):
    """As a merged decoder is: one If, and the same layers in each branch."""
    model = parse(f"""
    net (float[1, 2] x, bool use_cache) => (float[1, 2] y) <float[2, 2] w = {{2, 1, 0, 3}}> {{
        y = If(use_cache) <
            then_branch = cached () => (float[1, 2] p) {{
                h = MatMul(x, w)  r = Log(h)  p = MatMul(r, w) }},
            else_branch = first () => (float[1, 2] q) {{
                g = MatMul(x, w)  s = {activation}(g)  q = MatMul(s, w) }}
        >
    }}""")
    for attribute in model.graph.node[0].attribute:
        for node, layer in zip(attribute.g.node, ["block/up", "block/act", "head"], strict=True):
            node.name = f"/{layer}/{node.op_type}"
    return model


def countdown(step=1.0):
    """Each round takes `step` from `left` and its root, so the root of `x - 3` is in round 2."""
    return parse(f"""
    net (float[2] x, int64 n) => (float[2] last, float[N, 2] roots) {{
        last, all = Loop(n, , x) <body = step (int64 i, bool go, float[2] left)
            => (bool on, float[2] next, float[2] root) {{
                on = Identity(go)
                step = Constant<value_float = {step}>()
                next = Sub(left, step)
                root = Sqrt(next)
            }}>
        roots = Neg(all)
    }}""")


def countdown_feed(first, rounds):
    return np.float32([first, 100]), np.array(rounds)
