/** The kinds of op that colour tells apart. An op that no pattern knows is plain arithmetic. */

export const CATEGORY_NAMES = {
  product: "Matrix product, convolution",
  attention: "Attention, softmax",
  norm: "Normalisation",
  activation: "Activation",
  reduction: "Reduction, pooling",
  index: "Indexing, embedding",
  arithmetic: "Arithmetic",
  shape: "Shape, copy, creation",
};

export type Category = keyof typeof CATEGORY_NAMES;

const words = (list: string) => new RegExp(`^(${list.replaceAll(" ", "|")})$`);

// Names are in lower case without underscores, so that one list serves all three libraries.
const PATTERNS: [Category, RegExp][] = [
  ["attention", /attention|softmax|transformer/],
  ["norm", /(batch|layer|group|instance|rms|weight|lp)norm|^lrn$/],
  ["product", /conv(olution|\dd|transpose|integer|olve|$)|matmul|gemm|lstm|^gru|rnn|fft/],
  [
    "product",
    words(
      "(add|b|badd|addb|int|grouped|scaled)?m[mv] linear v?dot tensordot einsum outer inner kron",
    ),
  ],
  ["product", words("(linalg)?(solve|inv|svd|qr|eigh?|cholesky|lstsq) matvec vecdot vecmat")],
  ["activation", /(r|g|s|c|^)elu6?$|silu|sigmoid|tanh$|swish|mish|softplus|^threshold|^glu$/],
  ["reduction", /pool|reduce|loss|entropy|norm$|accumulate/],
  ["reduction", words("(nan)?(cum)?(sum|prod|mean|std|var|median) (nan)?(a|arg)?(max|min)")],
  ["reduction", words("all any topk (arg)?sort logsumexp varmean countnonzero trace average")],
  ["index", /embedding|gather|scatter|index|^take|^put|[gs]etitem|masked|nonzero|^where$/],
  ["shape", /view|shape|transpose|permute|squeeze|expand|flatten|split|stack|copy|pad|like$/],
  ["shape", /^(new|rand|as|broadcast|concat|lift|slice|select|cast|constant|unbind|repeat)/],
  ["shape", words("m?t to cat clone contiguous detach alias chunk narrow ravel tile roll flip")],
  ["shape", words("swapaxes moveaxis zeros? ones empty full fill eye identity a?range linspace")],
  ["shape", words("array scalartensor normal standardnormal uniform bernoulli tri[lu]?")],
];

/** `aten.addmm.default` is `addmm`, and `numpy.add.reduce` is `add.reduce`. */
export function shortName(op: string): string {
  const [namespace, ...parts] = op.split(".");
  if (!parts.length) return op;
  if (op.startsWith("aten._local_scalar_dense")) return "item";
  if (namespace === "aten") return parts[0].replace(/^_?native_|^_(?!_)|_legit.*|_for_cpu/g, "");
  const name = parts.filter((part) => part !== "ndarray" && part !== "default").join(".");
  return name.replace(/^__(\w+)__$/, "$1") || op;
}

/** An op's short name without what only PyTorch's insides call it by. */
export const plainName = (name: string) => name.replace(/_(with_indices|forward)$/, "");

const known = new Map<string, Category>();

export function categoryOf(op: string): Category {
  let category = known.get(op);
  if (!category) {
    const last = shortName(op).split(".").at(-1) ?? "";
    const name = last.toLowerCase().replace(/_|backward(_data)?/g, "");
    category = PATTERNS.find(([, pattern]) => pattern.test(name))?.[0] ?? "arithmetic";
    known.set(op, category);
  }
  return category;
}
