/** The source of a selection with its lines marked, and its call stack. */
import { fill, h } from "../base/dom";
import { listing } from "../base/listing";
import type { Host } from "../base/view";
import type { Frame, Graph } from "../graph/data";
import type { GraphPane } from "../graph/pane";
import { section } from "./parts";

const CONTEXT_LINES = 200;
const MOST_FRAMES = 30;

/** The nodes that ran from a line, directly or through calls. */
function nodesAt(graph: Graph, file: number, line: number): number[] {
  const through: boolean[] = [];
  for (const frame of graph.frames) {
    through.push((frame.file === file && frame.line === line) || !!through[frame.caller]);
  }
  return graph.where((node) => through[graph.stack[node]] && !graph.weights.has(node));
}

export class SourceSection {
  /** The line that the user clicked last, which stays in view for the selection that it made. */
  private picked: { frame: Frame; selection: number[] } | null = null;
  private picking: Frame | null = null;

  constructor(
    private pane: GraphPane,
    private host: Host,
  ) {}

  /** The listing and the call stack. `marks` are further frames whose lines are marked. */
  render(stack: number, marks: Frame[] = []): [HTMLElement, HTMLElement] | null {
    const { graph, selection } = this.pane;
    if (this.picking) this.picked = { frame: this.picking, selection };
    const picked = this.picked?.selection === selection ? this.picked.frame : undefined;
    const frames = graph.framesOf(stack).slice(0, MOST_FRAMES);
    if (!picked && !frames.length) return null;
    const source = h("section.jv-source");
    const rows = frames.map((frame) =>
      h(
        "button.jv-pair.jv-row",
        { onclick: () => show(frame), title: graph.textOf(frame) },
        h("span.jv-clip", { class: graph.files[frame.file].own ? "jv-own" : "" }, frame.function),
        h("span.jv-muted.jv-clip", graph.placeOf(frame).split("/").at(-1)),
      ),
    );
    const show = (frame: Frame) => {
      rows.forEach((row, index) => row.classList.toggle("jv-selected", frames[index] === frame));
      this.showListing(source, frame, frame === picked ? [] : marks);
      const own = frames.find(({ file }) => graph.files[file].own);
      if (own && !graph.files[frame.file].own) source.prepend(...this.ownLine(own));
    };
    show(picked ?? frames[0]);
    return [source, section("Call stack", rows)];
  }

  /** A library's line says little without the user's that led to it. */
  private ownLine(frame: Frame): HTMLElement[] {
    const text = this.pane.graph.textOf(frame);
    return [this.heading(frame, "Your line, "), h("div.jv-own-line.jv-mono.jv-message", text)];
  }

  private heading({ file, line }: Frame, lead = ""): HTMLElement {
    const { host } = this;
    const { path, title } = this.pane.graph.files[file];
    const open = () => host.openSource?.({ path, title, line });
    return h(
      "div.jv-heading",
      h("span.jv-clip", { title: path }, `${lead}${title.split("/").at(-1)}:${line}`),
      h("span.jv-spacer"),
      host.openSource && h("button.jv-link", { onclick: open }, lead ? "Go there" : "Go to source"),
    );
  }

  private showListing(parent: HTMLElement, frame: Frame, marks: Frame[]): void {
    const { pane } = this;
    const { graph } = pane;
    const { lines } = graph.files[frame.file];
    const linesOf = (frames: Frame[]) =>
      frames.filter((f) => f.file === frame.file).map((f) => f.line);
    const near = [...lines].filter(([line]) => Math.abs(line - frame.line) <= CONTEXT_LINES);
    const onPick = (line: number) => {
      this.picking = { ...frame, line };
      pane.pick(nodesAt(graph, frame.file, line));
      this.picking = null;
    };
    fill(
      parent,
      this.heading(frame),
      near.length
        ? listing(
            near.sort(([a], [b]) => a - b),
            {
              marked: linesOf([frame, ...marks]),
              pickable: new Set(linesOf(graph.frames)),
              onPick,
            },
          )
        : h("div.jv-muted", "The text of this file is not at hand."),
    );
  }
}
