/** The source, with the selection's lines marked and a gutter for breakpoints. */
import { fill, h, scrollWithin } from "../base/dom";
import { listing, yourLine } from "../base/listing";
import type { Frame } from "../graph/data";
import { onBrowse } from "./browsing";
import type { Context } from "./context";
import { Focus, type Handle, kernelsOf, type Lowering, timeOf } from "./lowering";
import { isTimed, mainKernels } from "./measures";

const MOST_FRAMES = 30;
/** Pixels of source to keep in sight above and below a line. */
const CONTEXT = 40;

interface Line {
  number: number;
  handles: Handle[];
  row: HTMLElement;
  gutter: HTMLButtonElement;
}

export class SourceColumn {
  private files = h("select.jv-file", { "aria-label": "File" });
  private open = h("button.jv-link", { onclick: () => this.goToSource() }, "Go to source");
  private text = h("div.jv-column-body");
  private stack = h("div.jv-callers", { "aria-label": "Call stack" });
  private depth = h("summary");
  private calls = h("details.jv-call-stack", { hidden: true }, this.depth, this.stack);
  private own = h("div");
  readonly element = h(
    "section.jv-column.jv-source-column",
    { "aria-label": "Source" },
    h("div.jv-column-head", h("b", "Source"), this.files, h("span.jv-spacer"), this.open),
    this.own,
    this.text,
    this.calls,
  );
  private lines: Line[] = [];
  private shown: { lowering: Lowering; file: number } | null = null;
  private place = { file: -1, line: 0 };
  /** A selection made by a click on a line, which stays where it is. */
  private picked: Focus | null = null;
  private isPinned = false;
  private resizes = new ResizeObserver(() => this.reveal());

  constructor(private context: Context) {
    this.resizes.observe(this.text);
    onBrowse(this.text, () => (this.isPinned = false));
    this.open.hidden = !context.host.openSource;
    this.files.onchange = () => {
      const file = Number(this.files.value);
      const line = context.lowering.graph.frames.find((frame) => frame.file === file)?.line ?? 1;
      this.show({ file, line });
    };
  }

  load(): void {
    const { graph, kernels, name } = this.context.lowering;
    const option = ({ title }: { title: string }, value: number) =>
      h("option", { value, title }, title.replace(/.*[/\\]/, ""));
    fill(this.files, graph.files.map(option));
    this.element.hidden = !graph.frames.length;
    const frames = kernels.flatMap(({ leading }) => leading.frames.slice(0, 1));
    const first = frames.find(({ file }) => graph.files[file].own) ?? frames[0] ?? graph.frames[0];
    const isSame = this.shown?.lowering.name === name;
    this.lines = [];
    if (first) this.show(isSame ? this.place : first);
  }

  showFocus(): void {
    const { focus, lowering } = this.context;
    const { graph } = lowering;
    const all = focus.leading?.frames ?? [];
    const frames = all.slice(0, MOST_FRAMES);
    const own = all.find(({ file }) => graph.files[file].own);
    const placeOf = (frame: Frame) => graph.placeOf(frame).replace(/.*[/\\]/, "");
    fill(
      this.own,
      own && own !== all[0] && yourLine(placeOf(own), graph.textOf(own), () => this.show(own)),
    );
    const caller = (frame: Frame) =>
      h(
        "button.jv-pair.jv-row",
        { onclick: () => this.show(frame), title: `in ${frame.function}` },
        h("span.jv-clip", graph.textOf(frame) || frame.function),
        h("span.jv-muted", placeOf(frame)),
      );
    fill(this.stack, frames.map(caller));
    fill(this.depth, `Call stack, ${all.length} deep`);
    this.calls.hidden = frames.length < 2;
    if (focus !== this.picked && frames.length) this.show(frames[0]);
  }

  draw(): void {
    const { focus, next, scale, state, lowering } = this.context;
    const { file, line } = this.place;
    const linesOf = (handles: Iterable<Handle>) =>
      new Set([...handles].map(({ frames }) => frames.find((frame) => frame.file === file)?.line));
    const marked = focus === this.picked ? new Set() : linesOf(focus.handles);
    const isAt = (frame: Frame) => frame.file === file && frame.line === line;
    if (focus.handles.some(({ frames }) => frames.some(isAt))) marked.add(line);
    const [fused, current] = [linesOf(focus.fused), linesOf(next ? [next.leading] : [])];
    const stops = new Set(state.debugger?.breakpoints.map((stop) => stop.line?.join(":")));
    const kernelsFor = isTimed(scale.measure) ? kernelsOf : mainKernels;
    const kernels = this.lines.map(({ handles }) => kernelsFor(handles));
    const longest = kernels.reduce((most, some) => Math.max(most, timeOf(some) ?? 0), 0);
    this.lines.forEach(({ number, handles, row, gutter }, index) => {
      const paint = scale.paint(handles, kernels[index], longest);
      const heat = `color-mix(in srgb, var(--jv-hot) ${100 * (paint?.heat ?? 0)}%, transparent)`;
      row.style.setProperty("--jv-paint", paint?.colour ?? heat);
      row.title = paint?.note ?? "";
      const outside = kernels[index].length
        ? undefined
        : handles.find(({ fate, isMissing }) => fate === "eager" || isMissing);
      row.dataset.note = outside?.fate ?? ((scale.measure === "gain" && paint?.note) || "");
      row.classList.toggle("jv-marked", marked.has(number));
      row.classList.toggle("jv-fused", fused.has(number));
      row.classList.toggle("jv-next", current.has(number));
      gutter.ariaPressed = String(stops.has(`${lowering.graph.files[file].path}:${number}`));
      gutter.disabled = !this.context.can("step") || !kernels[index].length;
    });
    [...this.stack.children].forEach((row, index) => {
      row.classList.toggle("jv-selected", !!focus.leading && isAt(focus.leading.frames[index]));
    });
  }

  dispose(): void {
    this.resizes.disconnect();
  }

  show({ file, line }: { file: number; line: number }): void {
    const { lowering } = this.context;
    this.place = { file, line };
    this.files.value = String(file);
    if (this.shown?.lowering !== lowering || this.shown.file !== file) this.list(file);
    this.shown = { lowering, file };
    this.isPinned = true;
    this.reveal();
    this.draw();
  }

  /** Until the user takes over, the line stays in sight as the page settles. */
  private reveal(): void {
    const row = this.text.querySelector(`[data-line="${this.place.line}"]`);
    if (!this.isPinned || !row?.parentElement?.clientHeight) return;
    const [outer, inner] = [row.parentElement, row].map((box) => box.getBoundingClientRect());
    const isNearEdge = inner.top < outer.top + CONTEXT || inner.bottom > outer.bottom - CONTEXT;
    if (isNearEdge) scrollWithin(row.parentElement, row, true);
  }

  private list(file: number): void {
    const { lowering } = this.context;
    const { lines } = lowering.graph.files[file];
    // Another tool's file may hold only the lines that ran, with blanks between.
    const isFiller = (line: number) => [-1, 0, 1].every((step) => !lines.get(line + step));
    const texts = [...lines].filter(([line]) => !isFiller(line)).sort(([a], [b]) => a - b);
    const pickable = { has: (number: number) => lowering.atLine(file, number).length > 0 };
    const onPick = (number: number) => {
      this.place = { file, line: number };
      const handles = lowering.atLine(file, number);
      const running = handles.filter(({ kernels }) => kernels.length);
      this.picked = new Focus(running.length ? running : handles);
      this.context.pick(this.picked);
    };
    const element = listing(texts, { marked: [], pickable, onPick });
    this.lines = [...element.querySelectorAll<HTMLElement>(".jv-line")].flatMap((row) => {
      const number = Number(row.dataset.line);
      if (!pickable.has(number)) return [];
      const label = `Breakpoint at line ${number}`;
      const gutter = h("button.jv-gutter", { title: label, "aria-label": label });
      gutter.onclick = (event) => {
        event.stopPropagation();
        this.toggleBreakpoint(file, number);
      };
      row.prepend(gutter);
      return [{ number, handles: lowering.atLine(file, number), row, gutter }];
    });
    for (const { frames, reason } of lowering.breaks) {
      const line = frames.find((frame) => frame.file === file)?.line;
      const about = { title: `Graph break: ${reason}`, role: "img", "aria-label": "Graph break" };
      element.querySelector(`[data-line="${line}"]`)?.prepend(h("span.jv-break", about));
    }
    const missing = h("div.jv-empty", "The text of this file is not at hand.");
    fill(this.text, texts.length ? element : missing);
  }

  private toggleBreakpoint(file: number, number: number): void {
    const { lowering, state } = this.context;
    const { path, title } = lowering.graph.files[file];
    const here = state.debugger?.breakpoints.filter(
      ({ line }) => line?.[0] === path && line[1] === number,
    );
    const target = `${title.startsWith("Cell ") ? title : path}:${number}`;
    this.context.toggleBreakpoint(target, here?.map((stop) => stop.target) ?? []);
  }

  private goToSource(): void {
    const { path, title } = this.context.lowering.graph.files[this.place.file];
    this.context.host.openSource?.({ path, title, line: this.place.line });
  }
}
