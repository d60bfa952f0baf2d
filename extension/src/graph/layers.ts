/** A layer's settings, such as `3→64, 7×7, stride 2`. They are read from the ops that it ran. */
import type { Graph } from "./data";
import type { Item } from "./item";
import type { Outline } from "./outline";

/** A module that computes more than this is no single layer, whatever ops it has. */
const MOST_OPS_IN_A_LAYER = 5;

type Shape = number[];

/** An op's arguments by position, and the shapes of the arrays among them. */
interface Given {
  name: string;
  /** The class of the module that ran it. */
  layer: string;
  texts: string[];
  operands: Shape[];
  output: Shape;
}

const numbersIn = (text = "") => text.match(/-?\d+/g)?.map(Number) ?? [];
const shapeOf = (graph: Graph, type: number) => (graph.types[type]?.shape ?? []) as Shape;

/** `stride 2` or `stride 2×1`, or "" if that is the usual. */
function option(name: string, text: string | undefined, usual: number): string {
  const numbers = numbersIn(text);
  if (numbers.every((number) => number === usual)) return "";
  return `${name} ${new Set(numbers).size > 1 ? numbers.join("×") : numbers[0]}`;
}

function convolution({ name, texts, operands: [input, weight], output }: Given): string[] {
  if (!weight) return [];
  const kernel = weight.slice(2);
  const channels = (shape: Shape) => shape.at(-kernel.length - 1);
  const isTransposed = name.includes("transpose");
  return [
    `${channels(input)}→${channels(output)}`,
    kernel.length > 1 ? kernel.join("×") : `kernel ${kernel[0]}`,
    option("stride", texts[3], 1),
    option("dilation", texts[isTransposed ? 7 : 5], 1),
    option("groups", texts[name === "convolution" ? 8 : 6], 1),
  ];
}

function pooling({ name, texts, layer }: Given): string[] {
  // Pooling along one axis is run as along two.
  const axes = /Pool1d$/.test(layer) ? 1 : Number(/(\d)d/.exec(name)?.[1]);
  const given = numbersIn(texts[1]).slice(-axes);
  const kernel = given.length === 1 ? Array<number>(axes).fill(given[0]) : given;
  const stride = numbersIn(texts[2]).slice(-axes).join();
  if (name.includes("adaptive")) return [`to ${kernel.join("×")}`];
  return [
    axes > 1 ? kernel.join("×") : `kernel ${kernel[0]}`,
    option(
      "stride",
      stride === kernel.join() ? "" : stride,
      new Set(kernel).size > 1 ? 0 : kernel[0],
    ),
  ];
}

const DESCRIBERS: [op: RegExp, describe: (given: Given) => string[]][] = [
  [/^(convolution|conv(_transpose)?\dd)$/, convolution],
  [/^(adaptive_)?(max|avg)_pool\dd(_with_indices)?$/, pooling],
  [/^upsample_/, ({ name }) => [/^upsample_([a-z]+)/.exec(name)?.[1] ?? ""]],
  [/^embedding$/, ({ operands: [table] }) => [table.join("→")]],
  [
    /^(cudnn_)?batch_norm/,
    ({ operands: [input], layer }) => (/BatchNorm/.test(layer) ? [String(input[1])] : []),
  ],
  [/^(fused_)?(layer|rms)_norm$/, ({ texts }) => [numbersIn(texts[1]).join("×")]],
  [/^group_norm$/, ({ operands: [input], texts }) => [String(input[1]), groupsOf(texts)]],
];

/** The native op has the sizes before the groups. */
const groupsOf = (texts: string[]) => `${texts[texts.length > 6 ? 6 : 1]} groups`;

/** The settings of an op of PyTorch's that has some, or "". */
export function settingsOfOp(graph: Graph, node: number): string {
  const { op, name, operands, outputs } = graph.callOf(node);
  const describe = op.startsWith("aten.") && DESCRIBERS.find(([ops]) => ops.test(name))?.[1];
  if (!describe || !operands.length || !outputs.length) return "";
  const given: Given = {
    name,
    layer: graph.describeScope(graph.scope[node]).type,
    texts: graph.argumentsOf(node).map(([, text]) => text),
    operands: operands.map(([, type]) => shapeOf(graph, type)),
    output: shapeOf(graph, outputs[0]),
  };
  const isKnown = [...given.operands, given.output].flat().every(Number.isInteger);
  return isKnown && given.output.length ? describe(given).filter(Boolean).join(", ") : "";
}

/** `16→2×8`: the axes of a weight that JAX's product sums over, and its others. */
function settingsOfContraction(graph: Graph, node: number): string {
  const { operands } = graph.callOf(node);
  const at = graph.inputsOf(node).findIndex((input) => graph.weights.has(input));
  const [, text = ""] = graph.argumentsOf(node).find(([key]) => key === "dimension_numbers") ?? [];
  const summed = numbersIn(text.match(/\([^()]*\)/g)?.[at]);
  if (operands.length !== 2 || !summed.length) return "";
  const shape = shapeOf(graph, operands[at][1]);
  const sizes = (isSummed: boolean) =>
    shape.filter((_, axis) => summed.includes(axis) === isSummed).join("×") || "1";
  return `${sizes(true)}→${sizes(false)}`;
}

/** `768→3072`, if the op multiplies by a weight. */
function settingsOfProduct(graph: Graph, node: number): string {
  const { name, operands } = graph.callOf(node);
  if (name === "dot_general") return settingsOfContraction(graph, node);
  if (!/^(addmm|mm|bmm|matmul|linear)$/.test(name)) return "";
  const at = name === "addmm" ? 2 : 1;
  // The weights of a layer that was made while tracing come from ops.
  const isLinear = graph.describeScope(graph.scope[node]).type === "Linear";
  if (!operands[at] || !(isLinear || graph.weights.has(graph.inputsOf(node)[at]))) return "";
  const sizes = shapeOf(graph, operands[at][1]).slice(-2);
  return sizes.length < 2 ? "" : (name === "linear" ? sizes.reverse() : sizes).join("→");
}

/** Of the layers of PyTorch's that run many ops, which their weights' names give away. */
function settingsByWeights(graph: Graph, weights: number[]): string {
  const named = (pattern: RegExp) => weights.filter((node) => pattern.test(graph.titleOf(node)));
  const width = (node: number) => graph.typeOf(node)?.shape?.at(-1);
  const [[entry], states] = [named(/weight_ih(_l0)?$/), named(/weight_hh(_l\d+)?$/)];
  if (entry === undefined || !states.length) {
    const [projection, ...others] = named(/in_proj_weight$/);
    return projection === undefined || others.length || weights.length > 4
      ? ""
      : String(width(projection));
  }
  const layers = states.length > 1 && `${states.length} layers`;
  const bothWays = named(/_reverse$/).length > 0 && "bidirectional";
  return [`${width(entry)}→${width(states[0])}`, layers, bothWays].filter(Boolean).join(", ");
}

/** If an item is a module to be drawn as one layer, its settings, which may be "". Else null. */
export function layerOf(outline: Outline, item: Item): string | null {
  const { graph, order, hidden, look } = outline;
  if (!look.layers || item.scope <= 0 || item.levels > 1) return null;
  const { kind, type } = graph.describeScope(item.scope);
  if (kind !== "module") return null;
  if (outline.isBackward(item)) return item.isGroup ? null : "";
  const byWeights = settingsByWeights(graph, outline.summaryOf(item).weights);
  if (byWeights) return byWeights;
  const nodes = order.slice(item.start, item.end).filter((node) => !hidden[node]);
  if (!item.isGroup && graph.callOf(item.node).kind !== "op") return null;
  const computing = nodes.filter((node) => graph.callOf(node).category !== "shape");
  if (computing.length > MOST_OPS_IN_A_LAYER) return null;
  const settings = computing
    .map((node) => settingsOfOp(graph, node) || settingsOfProduct(graph, node))
    .filter(Boolean);
  // Instance norm is run as a batch norm of all samples' channels.
  const axes = Number(/^InstanceNorm(\d)d$/.exec(type)?.[1]);
  const [last] = graph.callOf(order[item.end - 1]).outputs;
  if (axes) return String(shapeOf(graph, last).at(-axes - 1) ?? "");
  // Pooling to one cell is run as a mean.
  if (/^Adaptive\w+Pool\dd$/.test(type) && !settings.length)
    return `to ${Array(Number(type.at(-2)))
      .fill(1)
      .join("×")}`;
  return settings.length > 1 ? null : (settings[0] ?? "");
}
