/** Where the time went: each row divides the one above. */
import { fill, h } from "../base/dom";
import { formatTime } from "../base/format";
import { namesOf, timesOf } from "../graph/faces";
import type { Item } from "../graph/item";
import type { Outline } from "../graph/outline";
import type { GraphPane } from "../graph/pane";

const ROWS = 6;
const ROW_HEIGHT = 15;
/** As shares of the width. */
const THINNEST = 0.006;
const ROOM_FOR_TEXT = 0.09;

function slowestNode({ graph, order }: Outline, { start, end }: Item): number {
  let slowest = order[Math.min(start, order.length - 1)];
  for (let at = start; at < Math.min(end, order.length); at++) {
    if (graph.time[order[at]] > graph.time[slowest]) slowest = order[at];
  }
  return slowest;
}

export class Icicle {
  readonly element = h("div.jv-icicle", { role: "img", "aria-label": "Time by scope" });
  /** The item that fills the top row, and a node by which to find it again. */
  private focus: { key: Item["key"]; node: number } | null = null;
  private shown: unknown[] = [];
  private items = new WeakMap<EventTarget, Item>();

  constructor(private pane: GraphPane) {
    // On the press, since a running trace may replace the bar before the release.
    this.element.onmousedown = ({ target, detail }) => {
      const item = target && this.items.get(target);
      if (!item) return;
      if (detail < 2) return pane.choose(item.parent ? item : null);
      const next = item.key === this.focus?.key ? item.parent : item;
      this.focus = next?.parent ? { key: next.key, node: pane.outline.order[next.start] } : null;
      this.draw();
    };
  }

  draw(): void {
    const { outline, graph, current } = this.pane;
    // Opening a group changes nothing here.
    const shown = [outline, current, this.focus];
    if (shown.every((part, index) => part === this.shown[index])) return;
    this.shown = shown;
    const top = (this.focus && outline.find(this.focus.key, this.focus.node)) ?? outline.root;
    const total = outline.timeOf(top);
    this.element.hidden = !total;
    const lineage = current?.lineage() ?? [];
    const bars: HTMLElement[] = [];
    const pending = total ? [{ item: top, left: 0, row: 0 }] : [];
    for (const { item, left, row } of pending) {
      const time = outline.timeOf(item);
      const [name] = namesOf(graph, item);
      const label = `${name} ${timesOf(item)}`.trim();
      const bar = h("div", time / total > ROOM_FOR_TEXT && label, {
        title: `${label}: ${formatTime(time)}. Double-click to zoom ${row ? "in" : "out"}.`,
        class: item === current ? "jv-selected" : item.isGroup ? "jv-group" : "",
        "data-category": graph.callOf(slowestNode(outline, item)).category,
        style: `left: ${left * 100}%; width: ${(time / total) * 100}%; top: ${row * ROW_HEIGHT}px`,
      });
      if (lineage.includes(item)) bar.style.zIndex = "1";
      this.items.set(bar, item);
      bars.push(bar);
      let edge = left;
      for (const child of row + 1 < ROWS ? outline.children(item) : []) {
        const share = outline.timeOf(child) / total;
        if (share >= THINNEST || lineage.includes(child))
          pending.push({ item: child, left: edge, row: row + 1 });
        edge += share;
      }
    }
    this.element.style.height = `${((pending.at(-1)?.row ?? 0) + 1) * ROW_HEIGHT}px`;
    fill(this.element, bars);
  }
}
