"""The ops that a file may run. Each computes arrays from arrays, and has no other effect."""

PRIMITIVES = frozenset({
    # Element by element
    "abs", "acos", "acosh", "add", "add_any", "and", "asin", "asinh", "atan", "atan2", "atanh",
    "bessel_i0e", "bessel_i1e", "bitcast_convert_type", "cbrt", "ceil", "clamp", "clz", "complex",
    "conj", "convert_element_type", "copy", "cos", "cosh", "digamma", "div", "eq", "eq_to", "erf",
    "erf_inv", "erfc", "exp", "exp2", "expm1", "floor", "ge", "gt", "igamma", "igamma_grad_a",
    "igammac", "imag", "integer_pow", "is_finite", "le", "le_to", "lgamma", "log", "log1p",
    "logistic", "lt", "lt_to", "max", "min", "mul", "mulhi", "ne", "neg", "nextafter", "not", "or",
    "polygamma", "population_count", "pow", "real", "reduce_precision",
    "regularized_incomplete_beta", "rem", "round", "rsqrt", "select_n", "shift_left",
    "shift_right_arithmetic", "shift_right_logical", "sign", "sin", "sinh", "sqrt", "square",
    "sub", "tan", "tanh", "xor", "zeta",
    # Shapes and indices
    "broadcast_in_dim", "concatenate", "dynamic_slice", "dynamic_update_slice", "empty", "empty2",
    "gather", "iota", "pad", "reshape", "rev", "scatter", "slice", "split", "squeeze", "stack",
    "tile", "transpose", "unstack",
    # Reductions
    "approx_top_k", "argmax", "argmin", "cumlogsumexp", "cummax", "cummin", "cumprod", "cumsum",
    "reduce_and", "reduce_max", "reduce_min", "reduce_or", "reduce_prod", "reduce_sum",
    "reduce_window_max", "reduce_window_min", "reduce_window_sum", "reduce_xor",
    "select_and_gather_add", "select_and_scatter_add", "sort", "top_k",
    # Products and linear algebra
    "cholesky", "cholesky_update", "conv_general_dilated", "dot_general", "eig", "eigh", "fft",
    "geqp3", "geqrf", "hessenberg", "householder_product", "lu", "lu_pivots_to_permutation",
    "ormqr", "qr", "schur", "svd", "symmetric_product", "triangular_solve", "tridiagonal",
    "tridiagonal_solve",
    # Random numbers, which follow from a key
    "iota_2x32_shape", "random_bits", "random_clone", "random_fold_in", "random_gamma",
    "random_seed", "random_split", "random_unwrap", "random_wrap", "rng_bit_generator",
    "threefry2x32",
    "platform_index",
})  # fmt: skip

# Their one jaxpr follows from their names, so a node leaves it out.
SCATTERS = frozenset(f"scatter-{name}" for name in ("add", "sub", "mul", "min", "max"))
# They give their operands back. Their parameters matter only to JAX's transformations.
IDENTITIES = frozenset(
    {"device_put", "name", "optimization_barrier", "sharding_constraint", "stage", "stop_gradient"}
)
# A replay prints nothing, as it repeats no `print` of Python's.
PRINTS = frozenset({"debug_callback", "debug_print"})
FLOWS = frozenset({"cond", "scan", "while"})
# No primitives: a NumPy array on its way into JAX, and the guard of `x.item()`.
ASARRAY, ITEM = "asarray", "item"

KNOWN = PRIMITIVES | SCATTERS | IDENTITIES | PRINTS | FLOWS | {ASARRAY, ITEM}

# Running one of these again would repeat its effect, or give other numbers.
UNREPEATABLE = frozenset({"io_callback", "rng_uniform"})
