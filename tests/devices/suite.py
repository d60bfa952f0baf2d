"""Which of the other tests run on a device too."""

STANDIN = "standin"

SUITE = [
    "devices/on_device",
    *("capture/test_checkpointing.py", "capture/test_programs.py"),
    *("capture/test_torch_backward.py", "replay/test_optimisers.py", "replay/test_refusals.py"),
    *("replay/test_unrecorded_draws.py", "replay/test_values.py"),
    *("analysis/test_cost.py", "analysis/test_diff.py", "analysis/test_nonfinite.py"),
    *("storage/test_trace_files.py", "memory/test_memory_files.py", "trie/test_watch.py"),
    *("capture/test_failures.py", "capture/test_isolation.py", "capture/test_torch_idioms.py"),
    *("training/test_healthy.py", "training/test_stopping.py", "memory/test_torch_memory.py"),
]

# Parts of tests' ids.
CPU_ONLY = [
    # Their programs fail on a device with no trace too: they need NumPy's memory, or CPU tensors.
    *("packed_lstm", "numpy_into_torch", "numpy_round_trip"),
    *("moves_the_stream_on[<lambda>5", "moves_the_stream_on[<lambda>6"),
    *("an_unseeded_generator_refuses[reseeded]", "replay_from_any_state[<lambda>3]"),
    *("without_weights_no_data_is_stored", "viewed_and_saved_again_without_pytorch"),
    *("test_memory_files.py::test_each_versions_sample_opens", "leaves_the_loader_out"),
    *("np.asarray(a).sum()", "v.numpy()", "WEIGHT.numpy()", "torch.from_numpy(np.arange(4))"),
    *("v.apply_(", "tensor_split(", "test_is_right_or_refuses[line19]", "[lent_to_numpy]"),
    "a_batch_made_from_numpy_or_a_list",
    # They expect the CPU's name or ops.
    *("a_wider_layer_changes", "new_random_weights[options4", "new_random_weights[options5"),
    *("adams_floats_are_pointed_out", "device-cpu-meta", "the_branch_that_is_most_like_it"),
    *("a_layer_keeps_its_fast_path", "test_devices_are_told_apart"),
    # The stand-in has no sparse tensors, and no views in inference mode.
    *("a_changed_sparse_weight", "a.to_sparse()", "test_sparse_gradients", "sparse_and_quantised"),
    "[with torch.inference_mode():",
    # They take long, and a device changes little in them.
    *("a_model_of_over_64_mib", "test_closures[LBFGS]", "a_llama_step", "imports_are_lazy"),
]
