"""Attention weights against those that the libraries themselves give."""

import itertools

import numpy as np
import onnx
import pytest
import scipy.special
import torch
import transformers
from onnx import helper
from onnx.reference import ReferenceEvaluator
from torch import nn
from torch.nn.attention import SDPBackend, sdpa_kernel
from torch.nn.functional import scaled_dot_product_attention

import jitviz as jv
from jitviz.dialects import dialect_named, op_info
from jitviz.ir import GraphBuilder
from tests.compare import seed

pytestmark = pytest.mark.filterwarnings("error::jitviz.JitvizWarning")

SIZES = {"hidden_size": 16, "num_hidden_layers": 2, "num_attention_heads": 4, "vocab_size": 20}
MODELS = {
    "h.1.attn": lambda: transformers.GPT2Config(n_embd=16, n_layer=2, n_head=4, vocab_size=20),
    "encoder.layer.1": lambda: transformers.BertConfig(**SIZES, intermediate_size=8),
    "layers.1.self_attn": lambda: transformers.LlamaConfig(
        **SIZES, intermediate_size=8, num_key_value_heads=2
    ),
}


@pytest.mark.parametrize("padded", [False, True])
@pytest.mark.parametrize("path", MODELS)
@torch.no_grad()
def test_transformers_give_the_same_as_output_attentions(path, padded):
    seed(0)
    config = MODELS[path]()
    config.initializer_range = 0.5
    model = transformers.AutoModel.from_config(config).eval()
    mask = torch.tensor([[1] * 5, [1, 1, 1, 0, 0]]) if padded else None
    inputs = {"input_ids": torch.randint(1, 20, (2, 5)), "attention_mask": mask}
    fused = jv.trace(model, (), inputs)
    assert fused.to_frame().op.str.contains("flash_attention").any()
    model.set_attn_implementation("eager")
    expected = model(**inputs, output_attentions=True).attentions[1]
    for trace in (fused, jv.trace(model, (), inputs)):
        torch.testing.assert_close(trace.attention(path), expected)
    with pytest.raises(ValueError, match="has 2 attention ops"):
        fused.attention("")


def masks():
    allowed = torch.rand(2, 1, 3, 5) > 0.3
    allowed[0, 0, 1] = False
    return [{}, {"is_causal": True}, {"attn_mask": allowed}, {"attn_mask": torch.randn(3, 5)}]


class Attend(nn.Module):
    def __init__(self, options):
        super().__init__()
        self.options = options

    def forward(self, query, key, value):
        return scaled_dot_product_attention(query, key, value, **self.options)


@pytest.mark.parametrize("form", ["flash", "math", "inference", "exported"])
def test_scaled_dot_product_attention(form):
    """With the identity matrix for its values, the op gives its own weights."""
    seed(0)
    cases = list(itertools.product(masks(), [(4, None), (2, 0.3), (1, None)]))
    for options, (heads, scale) in cases[1::3] if form == "exported" else cases:
        attend = Attend(options | {"scale": scale, "enable_gqa": heads < 4})
        sample = torch.randn(2, 4, 3, 5), torch.randn(2, heads, 5, 5), torch.randn(2, heads, 5, 5)
        expected = attend(*sample[:2], torch.eye(5).repeat(2, heads, 1, 1))
        if form == "exported":
            trace = jv.load(torch.export.export(attend, sample), sample=sample)
        else:
            backend = SDPBackend.MATH if form == "math" else SDPBackend.FLASH_ATTENTION
            with sdpa_kernel(backend), torch.inference_mode(form == "inference"):
                trace = jv.trace(attend, sample)
        torch.testing.assert_close(trace.attention(""), expected)


@pytest.mark.parametrize("masked", ["nothing", "padding", "future"])
@pytest.mark.parametrize("norm_first", [False, True])
def test_pytorchs_own_layers(masked, norm_first):
    seed(0)
    layer = nn.TransformerEncoderLayer(8, 2, 8, 0, batch_first=True, norm_first=norm_first)
    x = torch.randn(2, 4, 8)
    padding = torch.tensor([[0, 0, 0, 1], [0] * 4]).bool() if masked == "padding" else None
    future = torch.ones(4, 4).triu(1).bool() if masked == "future" else None
    tokens = layer.norm1(x).detach() if norm_first else x
    sample = (tokens, tokens, tokens, padding)
    expected = layer.self_attn(*sample, attn_mask=future, average_attn_weights=False)[1].detach()
    traces = {"bmm": jv.trace(layer.self_attn, sample, {"attn_mask": future})}
    layer.eval()
    with torch.no_grad():
        traces["native_multi_head"] = jv.trace(layer.self_attn, sample, {"attn_mask": future})
        traces["encoder_layer_fwd"] = jv.trace(layer, (x, future, padding))
    for op, trace in traces.items():
        assert trace.to_frame().op.str.contains(op).any()
        torch.testing.assert_close(trace.attention(""), expected)
    if masked == "padding" and not norm_first:
        with torch.no_grad():
            nested = jv.trace(nn.TransformerEncoder(layer, 2).eval(), (x, None, padding))
        expected = expected.masked_fill(padding[:, None, :, None], 0)
        torch.testing.assert_close(nested.attention("layers.0"), expected)


def gpu_calls(q, k, v, bias):
    """Each op with arguments as its schema orders them, and the mask that they amount to."""
    top, bottom = (torch.ones(3, 5).tril(at).log() for at in (0, 2))
    by_token = [item.transpose(1, 2) for item in (q, k, v)]
    window = {"window_size_left": 1, "window_size_right": 0}
    sdp = "_scaled_dot_product"
    return [
        (f"{sdp}_flash_attention", (q, k, v, 0.0, True), {}, bottom),
        (f"{sdp}_efficient_attention", (q, k, v, bias, False, 0.0, True), {}, bias + top),
        (f"{sdp}_cudnn_attention", (q, k, v, bias, True), {}, bias),
        (f"{sdp}_fused_attention_overrideable", (q, k, v, None, 0.0, True), {}, top),
        (f"{sdp}_attention_math_for_mps", (q, k, v, bias), {}, bias),
        ("_efficient_attention_forward", (*by_token, bias, *[None] * 4, 0.0, 2), {}, bias + bottom),
        (
            "_flash_attention_forward",
            (*by_token, None, None, 3, 5, 0.0, False, False),
            window,
            bottom + torch.ones(3, 5).triu(1).log(),
        ),
    ]


def test_the_signatures_of_other_devices_kernels():
    seed(0)
    q, k, v, bias = torch.randn(2, 2, 3, 4), *torch.randn(2, 2, 2, 5, 4), torch.randn(3, 5)
    for name, args, kwargs, mask in gpu_calls(q, k, v, bias):
        node = GraphBuilder("gpu").add(f"aten.{name}.default")
        assert op_info(node.op).attends
        weights = dialect_named("torch").attention(node, args, kwargs | {"scale": 0.7})
        torch.testing.assert_close(weights, (q @ k.mT * 0.7 + mask).softmax(-1))
    with pytest.raises(NotImplementedError, match="alibi_slopes"):
        dialect_named("torch").attention(node, args, {"alibi_slopes": bias})


@pytest.mark.parametrize("packed", [False, True])
@pytest.mark.parametrize("extra", ["causal", "mask", "cache"])
def test_onnx_attention(packed, extra, tmp_path):
    rng = np.random.default_rng(0)
    shapes = {"q": (2, 4, 3, 6), "k": (2, 2, 3, 6), "v": (2, 2, 3, 6)}
    attributes = {"scale": 0.4, "is_causal": int(extra == "causal")}
    if packed:
        shapes = {name: (2, 3, shape[1] * 6) for name, shape in shapes.items()}
        attributes |= {"q_num_heads": 4, "kv_num_heads": 2}
    if extra == "mask":
        shapes["mask"] = (3, 3)
    if extra == "cache":
        shapes |= {"mask": (3, 5), "past_k": (2, 2, 2, 6), "past_v": (2, 2, 2, 6)}
    feed = {name: rng.normal(size=shape).astype(np.float32) for name, shape in shapes.items()}

    def model(outputs, **more):
        node = helper.make_node("Attention", list(feed), outputs, **attributes, **more)
        inputs = [helper.make_tensor_value_info(name, 1, shape) for name, shape in shapes.items()]
        ends = [helper.make_tensor_value_info(name, 1, None) for name in outputs]
        graph = helper.make_graph([node], "attend", inputs, ends)
        return helper.make_model(graph, opset_imports=[helper.make_opsetid("", 23)], ir_version=11)

    reference = ReferenceEvaluator(model(["y", "pk", "pv", "weights"], qk_matmul_output_mode=3))
    onnx.save(model(["y", "pk", "pv"] if extra == "cache" else ["y"]), tmp_path / "a.onnx")
    weights = jv.load(tmp_path / "a.onnx", sample=jv.Args(**feed)).attention("")
    np.testing.assert_allclose(weights, reference.run(None, feed)[3], atol=1e-6, strict=True)


def by_hand(scores):
    powers = np.exp(scores - scores.max(-1, keepdims=True))
    return powers / powers.sum(-1, keepdims=True)


def in_place(scores):
    powers = np.exp(scores)
    powers /= np.sum(powers, -1)[..., None]
    return powers


def twice(scores):
    return np.exp(scores - scores.max()) / np.exp(scores - scores.max()).sum(-1, keepdims=True)


@pytest.mark.parametrize("softmax", [by_hand, in_place, twice])
def test_numpy_attention_is_told_from_a_classifiers_softmax(softmax):
    def model(x):
        with jv.scope("attend"):
            mixed = np.einsum("hqk,hkd->hqd", softmax(x @ x.swapaxes(1, 2) / 2), x)
        with jv.scope("classify"):
            return softmax(mixed)

    x = np.random.default_rng(0).normal(size=(2, 3, 4))
    trace = jv.trace(model, x)
    expected = scipy.special.softmax(x @ x.swapaxes(1, 2) / 2, -1)
    np.testing.assert_allclose(trace.attention(""), expected)
    np.testing.assert_allclose(trace.patched({0: x * 0}).attention("attend"), expected * 0 + 1 / 3)
    with pytest.raises(ValueError, match="no attention"):
        trace.attention("classify")
    with pytest.raises(ValueError, match="neither fused attention nor a softmax"):
        trace.attention(0)


def test_a_scope_that_only_makes_the_weights_gives_them():
    x = torch.eye(3)
    trace = jv.trace(lambda x: (x @ x.T / 2).softmax(-1), x)
    torch.testing.assert_close(trace.attention(""), trace.result)
    with pytest.raises(ValueError, match="no attention"):
        jv.trace(nn.Sequential(nn.Linear(3, 3), nn.Softmax(-1)), x).attention("")


def test_dropout_is_said():
    seed(0)
    sample = tuple(torch.randn(3, 1, 2, 4, 4))
    trace = jv.trace(Attend({"dropout_p": 0.5}), sample)
    with pytest.warns(jv.JitvizWarning, match="has dropout"):
        weights = trace.attention("")
    torch.testing.assert_close(weights, (sample[0] @ sample[1].mT / 2).softmax(-1))
