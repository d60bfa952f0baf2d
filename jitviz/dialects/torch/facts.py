"""The facts of PyTorch's ops that their names tell. `ops` has those that need their schemas."""

import re
from functools import cached_property
from typing import Any, ClassVar

from jitviz.dialects.facts import OpInfo, named, starting
from jitviz.dialects.flow import Flow
from jitviz.dialects.torch.control_flow import EXPORTED_FLOWS, FLOWS
from jitviz.ir import Node, Value

# The dispatcher's ops that were recorded or imported here, by name. So a trace of a custom op
# replays, though no file may name one.
SEEN_OPS: dict[str, Any] = {}

# What the dispatcher never sees, so that a trace records it under a name of our own.
UNDISPATCHED = (
    *("torch.from_numpy", "torch.as_tensor", "torch.tensor", "torch.asarray"),
    *("torch.manual_seed", "torch.get_rng_state", "torch.set_rng_state", "torch.set_generator"),
    *("torch.set_data", "torch.set_storage", "torch.assign"),
    *("torch.set_grad", "torch.accumulate_grad", "torch.has_grad", "torch.random_state"),
    "torch.step_count",
)
GENERATOR_STATES = ("torch.random_state", "torch.get_rng_state", "torch.set_rng_state")

_ARRAY_OP = re.compile(r"(aten|prims|quantized)\.(\w+)\.\w+", re.ASCII)
# They reach files or the console.
_NOT_ARRAY_OPS = frozenset({"from_file", "save", "_print", "warn", "wait", "backward"})
_RANDOM = re.compile(
    r"^rand|dropout(?!_backward)|attention|sdp_choice|^rrelu|^(lstm|gru|rnn)(_relu|_tanh|_mps)?$"
    r"|(normal(_functional)?|uniform|bernoulli|nomial|poisson|exponential|geometric|cauchy)$"
    r"|(dirichlet|standard_gamma|_rnn|softmax_with_shape)$"
)
_GIVES_LOG_SUM = re.compile(
    r"(scaled_dot_product_)?(flash|efficient|cudnn|fused)_attention(_for_cpu|_forward|_overrideable)?"
)
_OPAQUE_OUTPUTS = {
    **dict.fromkeys(("cudnn_rnn", "miopen_rnn", "lstm_mps", "mkldnn_rnn_layer"), (3, 4, 5)),
    **dict.fromkeys(("cudnn_batch_norm", "batch_norm_with_update", "batch_norm_no_update"), (3,)),
    "scaled_dot_product_attention_math_for_mps": (1,),
}


class TorchOpInfo(OpInfo):
    READINGS: ClassVar = {
        **dict.fromkeys(("aten._local_scalar_dense.default", "aten.item.default"), "item"),
        **{"aten.equal.default": "equal", "aten.allclose.default": "allclose"},
        "aten.is_nonzero.default": "bool",
        "aten._nested_tensor_from_mask_left_aligned.default": "left_aligned",
    }
    INITIALISED: ClassVar = {
        "aten.empty_like.default": "aten.zeros_like.default",
        "aten.new_empty.default": "aten.new_zeros.default",
    }
    COPYING: ClassVar = dict.fromkeys(
        ("aten.view.default", "aten._unsafe_view.default"), "aten.reshape.default"
    )
    REFUSALS: ClassVar = {
        "torch.has_grad": ("a tensor's .grad is not the one that it had when traced", ""),
        "torch.step_count": (
            "replaying a later step of this optimiser needs a trace made on PyTorch 2.9 or later",
            "Trace each step by itself.",
        ),
        "torch.random_state": (
            "PyTorch's generator was used out of the trace's sight, "
            "and would give other numbers now",
            "Draw with PyTorch's own ops, in the thread that is traced.",
        ),
    }

    is_uninitialised = starting("aten.empty", "aten.new_empty")
    rearranges = starting(
        *("aten.t.", "aten.view.", "aten._unsafe_view.", "aten.transpose.", "aten.permute."),
        *("aten.detach.", "aten.alias.", "aten.unsqueeze.", "aten.squeeze.", "aten.clone."),
        "aten.expand.",
    )
    may_be_skipped = named("alias", "clone", "contiguous", "detach", "expand", "reshape", "slice")
    may_alias = starting("torch.from_numpy", "torch.as_tensor", "torch.asarray")
    addresses_storage = starting("aten.as_strided", "torch.set_storage")
    has_hidden_state = starting("torch.")
    handles_random_state = starting(*GENERATOR_STATES)
    reads_grad = starting("torch.has_grad", "torch.accumulate_grad")
    saves_output = starting("aten.detach.default")
    reads_types_only = named("is_same_size", "fused_sdp_choice")
    is_sized_by_number = named(
        "arange", "topk", "linspace", "repeat", "repeat_interleave", "randperm"
    )
    is_optional = starting(
        *("aten._to_copy.", "aten.clone.", "aten.detach.", "aten.native_dropout."),
        *("aten.empty_like.", "aten.bernoulli_."),
    )
    slices = named("slice", "select", "narrow")
    accumulates = starting("aten.add_.Tensor")
    attends = named(
        *("scaled_dot_product_attention", "scaled_dot_product_flash_attention_for_cpu"),
        *("scaled_dot_product_attention_math", "scaled_dot_product_attention_math_for_mps"),
        *("scaled_dot_product_flash_attention", "scaled_dot_product_efficient_attention"),
        *("scaled_dot_product_cudnn_attention", "scaled_dot_product_fused_attention_overrideable"),
        *("flash_attention_forward", "efficient_attention_forward", "cudnn_attention_forward"),
        *("native_multi_head_attention", "transformer_encoder_layer_fwd"),
    )

    def __init__(self, op: str) -> None:
        super().__init__(op)
        if op.startswith("aten."):
            name = op.split(".")[1]
            self.family = f"aten.{name}"
            plain = re.sub(r"^_?native_|^_(?!_)|_legit.*|_for_cpu", "", name)
            self.title = "item" if name == "_local_scalar_dense" else plain

    @property
    def is_array_op(self) -> bool:
        match = _ARRAY_OP.fullmatch(self.op)
        if match:
            return match[2] not in _NOT_ARRAY_OPS
        return self.op in UNDISPATCHED or self.op in EXPORTED_FLOWS

    @cached_property
    def is_random(self) -> bool:  # type: ignore[override]
        return self.op in GENERATOR_STATES or bool(_RANDOM.search(self.stem))

    def flow(self, node: Node) -> Flow | None:
        return FLOWS[self.op](node) if self.op in FLOWS else None

    @cached_property
    def _gives_log_sum(self) -> bool:
        return bool(_GIVES_LOG_SUM.fullmatch(self.stem))

    def is_opaque(self, output: Value) -> bool:
        if self._gives_log_sum:
            return output.index > 0 and not self.is_log_sum(output)
        return output.index in _OPAQUE_OUTPUTS.get(self.stem, ())

    def is_log_sum(self, output: Value) -> bool:
        return output.index == 1 and self._gives_log_sum and "float" in output.type.dtype

    def gives_offset(self, node: Node) -> bool:
        return self.family == "aten.as_strided" and node.args[3:] not in ((), (None,))
