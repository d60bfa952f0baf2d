"""Every test that some release of PyTorch cannot run, and why. pytest's header lists them.

A rule is for a test whose own set-up needs what the release lacks, or that asserts what PyTorch
did not yet do. Where it is a feature of ours that a release cannot give, a test asserts our error.
"""

from importlib.metadata import distribution
from typing import NamedTuple

_TORCH = distribution("torch")
RELEASE = tuple(map(int, _TORCH.version.split(".")[:2]))


class Rule(NamedTuple):
    applies: bool
    reason: str
    tests: tuple[str, ...]  # each is a part of a test's id, or of a file's path


ALL_RULES = [
    Rule(
        RELEASE != (2, 13),
        "each ExecuTorch, with its torchao, installs only beside its own PyTorch",
        ("importers/test_executorch.py", "test_the_parts_of_a_tensor_subclass_are_named"),
    ),
    Rule(
        RELEASE != (2, 13),
        "JAX is installed only in the main environment",
        ("tests/jax", "jax.md]"),
    ),
    Rule(
        (_TORCH.read_text("INSTALLER") or "").strip() == "conda",
        "conda-forge's build has no demo back end",
        ("test_a_lowered_modules_handles_lead_where_pytorchs_own_error_does",),
    ),
    Rule(
        RELEASE < (2, 7),
        "the file that its exporter writes gives the first op no line of the user's",
        ("test_an_exported_model_has_its_ops_weights_scopes_and_lines[dynamo]",),
    ),
    Rule(
        RELEASE < (2, 8),
        "export guards on the outcome of `sym_max`",
        ("test_symbolic_arithmetic_replays",),
    ),
    Rule(
        RELEASE < (2, 13),
        "a graph for any size runs the same ops as one for a fixed size",
        ("test_a_newer_graph_that_takes_over_an_old_size_is_no_control_flow",),
    ),
    Rule(
        RELEASE < (2, 9),
        "flash attention on the CPU takes no grouped queries",
        (
            "test_transformers_give_the_same_as_output_attentions[layers.1.self_attn-False]",
            "test_scaled_dot_product_attention[flash]",
            "test_scaled_dot_product_attention[inference]",
        ),
    ),
    Rule(
        RELEASE < (2, 10),
        "`tolist` fails under `torch.func.grad`",
        ("test_torch_idioms.py::test_is_right_or_refuses[line0]",),
    ),
    Rule(
        RELEASE < (2, 13),
        "these features refuse, as test_torch_releases.py asserts",
        (
            *("tests/compiled/", "compiled.md]", "inspect_compiled]", "CompiledFunction"),
            *("test_a_view_can_be_made_again", "test_a_count_of_writes_can_be_put_back"),
            *("tests/lowering/dynamic/", "dynamic-shapes.md]", "README.md]"),
        ),
    ),
    Rule(
        RELEASE >= (2, 16),
        "TorchScript is gone",
        (
            "test_a_script_module_has_its_methods",
            "test_a_scripted_loop_and_branch_have_their_first_lines",
            "test_a_script_function_is_a_module",
            "test_the_source_is_shown_whole_unless_it_was_edited",
            "test_a_traced_modules_handles_have_lines",
            "test_library_layers_are_converted",
            "test_a_lowered_modules_handles_lead_where_pytorchs_own_error_does",
            "test_an_archive_needs_trust_and_must_be_whole",
            "test_a_file_is_damaged_only_where_torchscript_works",
            "test_view_asks_for_trust_and_opens_a_browser",
            "test_a_dump_fresh_from_pytorch_opens",
            "test_replays[r = torch.jit.trace",
            "trie/test_against_torch_lazy.py",
        ),
    ),
]
RULES = [rule for rule in ALL_RULES if rule.applies]


def rule_against(test: str) -> Rule | None:
    return next((rule for rule in RULES if any(part in test for part in rule.tests)), None)
