/** Colours boxes by a measure instead of by kind of op. */
import { formatBytes, formatCount, formatNumber, formatTime } from "../base/format";
import type { Item } from "../graph/item";
import type { GraphPane, Painter } from "../graph/pane";
import { harmTest, type Run, type Stats } from "./run";

export const MEASURES = {
  kind: "Kind of op",
  time: "Time",
  memory: "Memory",
  flops: "FLOPs",
  magnitude: "Magnitude",
};

export type Measure = keyof typeof MEASURES;

/** Heat is relative to the hottest box on screen, so opening a scope shows its own hot spots. */
function relative(pane: GraphPane, measure: (item: Item) => number) {
  let known: { scene: object; values: number[] } | undefined;
  return () => {
    if (known?.scene !== pane.scene) {
      const values = pane.scene.boxes.map(({ item }) => measure(item)).filter((value) => value > 0);
      known = { scene: pane.scene, values: values.sort((a, b) => a - b) };
    }
    return { least: known.values[0], most: known.values[known.values.length - 1] };
  };
}

function byAmount(
  pane: GraphPane,
  measure: (item: Item) => number,
  format: (value: number) => string,
): Painter {
  const range = relative(pane, measure);
  return (_, item) => {
    const value = measure(item);
    return value > 0 ? { heat: Math.sqrt(value / range().most), note: format(value) } : null;
  };
}

/** Masks count for nothing here: neither their infinities nor their huge numbers. */
function byMagnitude(pane: GraphPane, run: Run, stats: Stats): Painter {
  const [isHarmed, masked] = [harmTest(run), new Set(stats.masked)];
  const ownNodes = (item: Item) =>
    item.kind === "node" ? [item.node] : pane.outline.nodesOf(item);
  const sizeOf = (node: number) => {
    const [min, max] = [stats.min[node] ?? 0, stats.max[node] ?? 0];
    if (!masked.has(node)) return Math.max(-min, max);
    return min === max ? 0 : Math.abs(max);
  };
  const largest = (item: Item) => ownNodes(item).reduce((most, n) => Math.max(most, sizeOf(n)), 0);
  const range = relative(pane, largest);
  return (_, item) => {
    const nodes = ownNodes(item);
    const nans = nodes.filter(isHarmed).flatMap((node) => stats.counts[node]?.[0] ?? []);
    if (nans.length) return { colour: "var(--jv-bad)", note: nans.some(Boolean) ? "NaN" : "inf" };
    const value = largest(item);
    if (!value) return null;
    const { least, most } = range();
    const heat = most > least ? Math.log(value / least) / Math.log(most / least) : 0.5;
    return { heat, note: formatNumber(value, 3) };
  };
}

export function painterFor(measure: Measure, pane: GraphPane, run: Run | null): Painter | null {
  const summary = (item: Item) => pane.outline.summaryOf(item);
  switch (measure) {
    case "time":
      return byAmount(pane, (item) => pane.outline.timeOf(item), formatTime);
    case "memory":
      return byAmount(pane, (item) => summary(item).bytes, formatBytes);
    case "flops":
      return byAmount(pane, (item) => summary(item).flops, formatCount);
    case "magnitude":
      return run?.stats ? byMagnitude(pane, run, run.stats) : null;
    case "kind":
      return null;
  }
}
