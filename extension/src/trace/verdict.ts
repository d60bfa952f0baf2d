/** Whether a trace replays, at a glance and in full. */
import { type Child, h } from "../base/dom";
import { plural } from "../base/format";
import type { GraphPane } from "../graph/pane";
import { nodeLink, nodeList, section } from "./parts";
import type { Run } from "./run";

export function replayVerdict(
  pane: GraphPane,
  run: Run,
): { text: string; tone: string; why: string } {
  const { guards, escapes } = pane.outline.summaryOf(pane.outline.root);
  if (run.error || run.obstacles.length) {
    const why = run.obstacles.length ? "" : "The traced code raised before it was done.";
    return { text: "Does not replay", tone: "jv-bad", why };
  }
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
  const verdict = run && !run.running && replayVerdict(pane, run);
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
