/** Gradient norms, on a logarithmic scale: along the timeline, and for the layers that grew. */
import { type Child, h, svg } from "../base/dom";
import { formatNumber } from "../base/format";
import type { Bar, Growth, Training } from "./data";

const HEIGHT = 40;
const MARGIN = 4;
const CROSS = 20;

/** From a norm to its height. Small wobbles stay small, since the range spans a factor of 10. */
function scaleOf(norms: number[]): (norm: number) => number {
  const logs = norms.filter((norm) => norm > 0).map(Math.log10);
  const low = logs.length ? Math.min(...logs) : 0;
  const span = Math.max(Math.max(...logs) - low, 1);
  const share = (norm: number) => Math.max((Math.log10(norm) - low) / span, 0);
  return (norm) => HEIGHT - MARGIN - (HEIGHT - 2 * MARGIN) * share(norm);
}

function line(points: [x: number, norm: number][]): SVGElement {
  const y = scaleOf(points.map(([, norm]) => norm));
  // The first point comes twice, so that a single one shows as a dot.
  const places = [...points.slice(0, 1), ...points].map(([x, norm]) => `${x},${y(norm)}`);
  return svg("polyline.jv-trie-norm-line", { points: places.join(" ") });
}

export function normChart(bars: Bar[], slots: number): SVGElement {
  const points = bars.flatMap(({ norm }, x): [number, number][] =>
    typeof norm === "number" ? [[x + 0.5, norm]] : [],
  );
  const faults = bars.map(
    ({ norm }, x) =>
      typeof norm === "string" &&
      svg("path.jv-trie-nonfinite", {
        d: `M${x + 0.2},${MARGIN} l0.6,${CROSS} m-0.6,0 l0.6,${-CROSS}`,
      }),
  );
  const box = { viewBox: `0 0 ${slots} ${HEIGHT}`, preserveAspectRatio: "none" };
  return svg("svg.jv-trie-norms", box, faults, line(points));
}

function growthRow({ layer, factor, norms }: Growth): Child {
  const box = { viewBox: `0 0 ${norms.length - 1} ${HEIGHT}`, preserveAspectRatio: "none" };
  return [
    h("span.jv-mono.jv-tail", { title: layer }, h("bdi", layer)),
    svg("svg", box, line(norms.map((norm, x) => [x, norm]))),
    h("span", { title: `Last: ${formatNumber(norms.at(-1) ?? 0)}` }, `${formatNumber(factor, 2)}×`),
  ];
}

/** `open` shows the newest step's graph, where a kernel can send it. */
export function trainingPane({ failure, grown, newest }: Training, open?: () => void): Child {
  const title = failure ? "Gradient norms that grew before the stop" : "Gradient norms that grow";
  return [
    open &&
      newest !== null &&
      h("p", h("button.jv-link", { onclick: open }, `Open the graph of step ${newest}`)),
    grown.length > 0 && [h("div.jv-heading", title), h("div.jv-trie-grown", grown.map(growthRow))],
    failure && [
      !grown.length && h("p.jv-muted", "No layer's gradient norm grew before the stop."),
      h("div.jv-heading", "Why it stopped"),
      h("p.jv-trie-note", failure.text),
    ],
  ];
}
