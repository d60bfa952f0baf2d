/** The menu that says how a graph is drawn, and saves the drawing. */
import { h, iconButton } from "../base/dom";
import { svgOf } from "../picture/svg";
import type { Look } from "./outline";
import type { GraphPane } from "./pane";

const CHOICES: [keyof Look, name: string, meaning: string][] = [
  [
    "layers",
    "Layers and variables",
    "A module is one box with its settings, and ops get your names.",
  ],
  ["plumbing", "Plumbing", "Views, aliases, copies and casts get boxes."],
];

export class LookMenu {
  private ticks = CHOICES.map(() => h("input", { type: "checkbox" }));
  // It takes the focus from a press on a label, which would otherwise close it.
  private menu = h("div", { hidden: true, tabindex: -1 });
  private button = iconButton("settings", "How to draw", () => this.show(!!this.menu.hidden));
  readonly element = h("div.jv-look", this.button, this.menu);

  constructor(private pane: GraphPane) {
    CHOICES.forEach(([key, name, meaning], at) => {
      const tick = this.ticks[at];
      tick.onchange = () => pane.setLook({ ...pane.look, [key]: tick.checked });
      this.menu.append(h("label", tick, h("span", name), h("span.jv-muted", meaning)));
    });
    this.menu.append(h("button", { onclick: () => this.save() }, h("span.jv-link", "Save as SVG")));
    this.element.addEventListener("focusout", ({ relatedTarget }) => {
      if (!this.element.contains(relatedTarget as Node | null)) this.show(false);
    });
    this.element.onkeydown = ({ key }) => key !== "Escape" || this.close();
  }

  private show(shown: boolean): void {
    CHOICES.forEach(([key], at) => (this.ticks[at].checked = this.pane.look[key]));
    this.menu.hidden = !shown;
    this.button.ariaExpanded = String(shown);
    if (shown) this.menu.focus({ preventScroll: true });
  }

  private close(): void {
    this.pane.focus();
  }

  private save(): void {
    const { scene, graph } = this.pane;
    const href = URL.createObjectURL(new Blob([svgOf(scene)], { type: "image/svg+xml" }));
    h("a", { href, download: `${graph.name || "graph"}.svg` }).click();
    setTimeout(() => URL.revokeObjectURL(href));
    this.close();
  }
}
