/** The scopes and lines that made the buffers, and their source. */
import { type Child, h } from "../base/dom";
import { listing, yourLine } from "../base/listing";
import type { Host } from "../base/view";
import type { Frame } from "../graph/data";
import type { MemoryData, Sources } from "./data";

export class Places {
  private sources: Sources;
  private lines: Map<number, string>[];

  constructor(
    private data: MemoryData,
    private host: Host,
  ) {
    this.sources = data.graph ?? data.sources ?? { frames: [], files: [], lines: [] };
    this.lines = this.sources.files.map(() => new Map());
    for (const [file, line, text] of this.sources.lines) this.lines[file].set(line, text);
  }

  scopeOf(place: number): string {
    return this.data.places[place][0];
  }

  /** `train.py:12`, or "" where no line is known. */
  lineOf(place: number): string {
    const frame = this.frameOf(place);
    return frame ? this.nameOf(frame) : "";
  }

  textOf(place: number): string {
    const frame = this.frameOf(place);
    return frame ? this.textAt(frame) : "";
  }

  /** The listing around the line. A package's comes with the user's line that led to it. */
  source(place: number): Child {
    const { files, frames } = this.sources;
    const frame = this.frameOf(place);
    if (!frame) return h("p.jv-muted", "No line of the run made this buffer.");
    let own: Frame | undefined = frame;
    while (own && !files[own.file].own) own = frames[own.caller];
    const mine = own === frame ? undefined : own;
    const lines = [...this.lines[frame.file]].sort(([a], [b]) => a - b);
    return [
      mine && yourLine(this.nameOf(mine), this.textAt(mine), () => this.open(mine)),
      h(
        "div.jv-heading",
        h("span.jv-clip", { title: files[frame.file].path }, this.nameOf(frame)),
        h("span.jv-spacer"),
        this.host.openSource &&
          h("button.jv-link", { onclick: () => this.open(frame) }, "Go to source"),
      ),
      lines.length
        ? listing(lines, { marked: [frame.line] })
        : h("p.jv-muted", "The text of this file is not at hand."),
    ];
  }

  private frameOf(place: number): Frame | undefined {
    return this.sources.frames[this.data.places[place][1]];
  }

  private nameOf({ file, line }: Frame): string {
    return `${this.sources.files[file].title.split("/").at(-1)}:${line}`;
  }

  private textAt({ file, line }: Frame): string {
    return this.lines[file].get(line)?.trim() ?? "";
  }

  private open({ file, line }: Frame): void {
    const { path, title } = this.sources.files[file];
    this.host.openSource?.({ path, title, line });
  }
}
