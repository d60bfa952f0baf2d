/** Where `torch.compile` broke its graphs and why, and what else there is to know of its run. */
import { fill, h } from "../base/dom";
import { plural } from "../base/format";
import type { Context } from "./context";
import type { GraphBreak } from "./lowering";

export class BreakBar {
  private summary = h("summary");
  private list = h("div.jv-break-list");
  private breaks = h("details", this.summary, this.list);
  private notices = h("div.jv-compile-notices");
  readonly element = h("div.jv-breaks", { hidden: true }, this.notices, this.breaks);

  constructor(private context: Context) {}

  draw(): void {
    const { lowering, state } = this.context;
    const notices = [...(lowering.compiled?.notices ?? []), ...(state.cautions ?? [])];
    this.element.hidden = !lowering.breaks.length && !notices.length;
    fill(
      this.notices,
      notices.map((text) => h("div", text)),
    );
  }

  load(): void {
    const { breaks, graph } = this.context.lowering;
    this.breaks.hidden = !breaks.length;
    const link = ({ frames }: GraphBreak) => {
      const frame = frames.find(({ file }) => graph.files[file].own) ?? frames.at(0);
      if (!frame) return h("span.jv-muted", "inside PyTorch");
      const onclick = (event: Event) => {
        event.preventDefault();
        this.context.reveal(frame);
      };
      return h("button.jv-link", { onclick }, graph.placeOf(frame).replace(/.*[/\\]/, ""));
    };
    fill(
      this.summary,
      h("b", plural(breaks.length, "graph break")),
      breaks.map((item) => [link(item), h("span.jv-muted", item.reason.split("\n")[0])]),
    );
    fill(
      this.list,
      breaks.map((item) => [h("div", link(item)), h("div", item.reason)]),
    );
  }
}
