/**
 * The kinds of op that colour tells apart. A graph's data has each op's name and category. The
 * functions here serve what has none: kernels, modules' classes, and older stored data.
 */
import vocabulary from "../../../jitviz/dialects/vocabulary.json";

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

const PATTERNS = vocabulary.categories.map(
  ([category, pattern]) => [category as Category, new RegExp(pattern)] as const,
);
const PLUMBING = new Set(vocabulary.plumbing.join(" ").split(" "));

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

export function factsByName(op: string) {
  const name = shortName(op);
  const plumbing = PLUMBING.has(name.toLowerCase().replaceAll("_", ""));
  return { name, category: categoryOf(op), plumbing };
}
