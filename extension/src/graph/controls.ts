/** What floats over the graph: breadcrumbs, zoom buttons and the list of keys. */
import { fill, h, icon, iconButton } from "../base/dom";
import { namesOf } from "./faces";
import type { Item } from "./item";
import { KEY_HELP } from "./keys";
import type { GraphPane } from "./pane";

const MOST_CRUMBS = 6;

export function zoomControls(pane: GraphPane): HTMLElement {
  const rows = KEY_HELP.map(([keys, meaning]) => [h("dt", keys), h("dd", meaning)]);
  const help = h("dl.jv-help", { hidden: true }, rows);
  const helpButton = iconButton("help", "Keys", () => (help.hidden = !help.hidden));
  helpButton.onblur = () => (help.hidden = true);
  return h(
    "div.jv-controls",
    iconButton("plus", "Zoom in", () => pane.camera.zoomBy(1.25)),
    iconButton("minus", "Zoom out", () => pane.camera.zoomBy(0.8)),
    iconButton("fit", "Fit", () => pane.fit()),
    iconButton("fold", "Back to the overview", () => pane.showOverview()),
    helpButton,
    help,
  );
}

export class Breadcrumbs {
  readonly element = h("nav.jv-crumbs", { "aria-label": "Breadcrumbs" });
  private trail: Item[] = [];
  private look = "";

  constructor(private pane: GraphPane) {}

  /** Leads to the selection, or else to the group in the middle of the screen. */
  draw(): void {
    const { current, scene, camera, outline, graph } = this.pane;
    const { x, y, width, height } = camera.visible;
    const [midX, midY] = [x + width / 2, y + height / 2];
    const around = scene.frames.findLast(
      (frame) =>
        !camera.shows(frame) &&
        Math.abs(frame.x + frame.width / 2 - midX) < frame.width / 2 &&
        Math.abs(frame.y + frame.height / 2 - midY) < frame.height / 2,
    );
    this.trail = (current ?? around?.item ?? outline.root).lineage();
    this.trail.splice(1, Math.max(0, this.trail.length - MOST_CRUMBS));
    const names = this.trail.map((item) => namesOf(graph, item)[0]);
    if (JSON.stringify(names) === this.look) return;
    this.look = JSON.stringify(names);
    const crumb = (name: string, index: number) => [
      index > 0 && icon("right"),
      h("button.jv-clip", { onclick: () => this.go(this.trail[index]), title: name }, name, {
        // Long names give way first.
        style: `flex-shrink: ${Math.max(name.length - 7, 0)}`,
      }),
    ];
    fill(this.element, names.map(crumb));
  }

  private go(item: Item): void {
    this.pane.choose(item.parent ? item : null);
    this.pane.fit(item);
  }
}
