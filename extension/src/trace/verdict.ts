/** Whether a trace replays, at a glance and in full. */
import { type Child, h } from "../base/dom";
import { plural } from "../base/format";
import type { Graph, NodeKind } from "../graph/data";
import type { GraphPane } from "../graph/pane";
import { nodeLink, nodeList, section } from "./parts";
import type { Run } from "./run";

export const NO_OPS =
  "No op was recorded. jitviz sees ops on PyTorch tensors, and on NumPy arrays that are " +
  "arguments or the cell's variables. It cannot see what pandas or compiled code does inside.";

/** Of the whole graph, whichever pass is shown. */
export function countKinds(graph: Graph): Record<NodeKind, number> {
  const counts = { input: 0, constant: 0, op: 0, guard: 0, escape: 0 };
  for (const call of graph.call) counts[graph.calls[call].kind] += 1;
  return counts;
}

export function replayVerdict(graph: Graph, run: Run): { text: string; tone: string; why: string } {
  const { op: ops, guard: guards, escape: escapes } = countKinds(graph);
  if (run.error || run.obstacles.length) {
    const why = run.obstacles.length ? "" : "The traced code raised before it was done.";
    return { text: "Does not replay", tone: "jv-bad", why };
  }
  if (run.lacksWeights) {
    return { text: "For viewing only", tone: "jv-warn", why: "Its file lacks the weights." };
  }
  if (!ops) return { text: "No ops recorded", tone: "jv-warn", why: NO_OPS };
  if (escapes) {
    const why = "Data left for code that jitviz cannot see, so replay needs that data unchanged.";
    return {
      text: `Replays on the same data · ${plural(escapes, "escape")}`,
      tone: "jv-warn",
      why,
    };
  }
  if (guards) {
    const why =
      "It holds for inputs of the traced types on which each guard gives the same answer.";
    return { text: `Replays · ${plural(guards, "guard")}`, tone: "jv-good", why };
  }
  return { text: "Replays", tone: "jv-good", why: "It holds for any inputs of the traced types." };
}

export function replayDetails(pane: GraphPane, run: Run | null): Child {
  const { graph } = pane;
  const listed = (title: string, test: (node: number) => boolean) => {
    const nodes = graph.where(test);
    return nodes.length > 0 && section(title, nodeList(pane, nodes));
  };
  const verdict = run && !run.running && replayVerdict(graph, run);
  return [
    verdict &&
      section(
        "Replay",
        verdict.why && h("div", verdict.why),
        run.obstacles.map(([reason, node]) =>
          h("div.jv-message", reason, node !== null && [" ", nodeLink(pane, node, "Show")]),
        ),
      ),
    listed("Guards", (node) => graph.callOf(node).kind === "guard"),
    listed("Escapes", (node) => graph.callOf(node).kind === "escape"),
    listed("Baked-in constants", (node) => graph.callOf(node).op === "constant"),
  ];
}
