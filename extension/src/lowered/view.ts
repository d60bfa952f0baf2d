/** The debug-handle view: source, traced graph, lowered graph and handles, with one selection. */
import { addStyle, fill, h } from "../base/dom";
import { plural } from "../base/format";
import type { Host, View } from "../base/view";
import traceCss from "../trace/trace.css";
import type { Context } from "./context";
import type { DebuggerState, LoweredData, State, Structure, Target } from "./data";
import { DebuggerBar, kernelAt } from "./debugger";
import { LoweredColumn, TracedColumn } from "./graphs";
import { Inspector } from "./inspector";
import css from "./lowered.css";
import { Focus, type Kernel, Lowering } from "./lowering";
import { type Measure, Scale, TOLERANCE } from "./measures";
import { Plot } from "./plot";
import { SourceColumn } from "./source";
import { HandleTable } from "./table";
import { Toolbar } from "./toolbar";
import { Verdict } from "./verdict";

const ACTIVITIES = { compare: "Comparing", profile: "Profiling", fit_precision: "Fitting" };
const MOVES = ["open", "step", "step_over", "resume", "restart"];

export class LoweredView implements View<LoweredData>, Context {
  // These are set by the first update that has a method, before anything is drawn.
  structure!: Structure;
  state!: State;
  lowering!: Lowering;
  scale!: Scale;
  focus = new Focus();

  private toolbar: Toolbar;
  private verdict = new Verdict(this);
  private debuggerBar = new DebuggerBar(this);
  private source: SourceColumn;
  private traced = new TracedColumn(this);
  private lowered = new LoweredColumn(this);
  private plot = new Plot(this);
  private table = new HandleTable(this);
  private inspector = new Inspector(this);
  private notice = h("div.jv-notice", { hidden: true });
  private failure = h("div.jv-notice.jv-bad.jv-failure", { role: "alert", hidden: true });
  private element: HTMLElement;

  private connected = true;
  private asked: string[] = [];
  private measure: Measure | null = null;
  /** The host's selection. While that is empty, the view rests on what is of most interest. */
  private selection: number[] = [];
  /** Whether a button of the debugger made the selection, which then moves on with it. */
  private isFollowing = false;

  constructor(
    root: HTMLElement,
    readonly host: Host,
  ) {
    addStyle(traceCss);
    addStyle(css);
    this.source = new SourceColumn(this);
    this.toolbar = new Toolbar(this, {
      onMethod: (index) => {
        this.open(index);
        this.pick(new Focus());
      },
      onMeasure: (measure) => {
        this.measure = measure;
        this.draw();
      },
      onFullScreen: () =>
        void (document.fullscreenElement ? document.exitFullscreen() : root.requestFullscreen()),
    });
    this.element = h(
      "div.jv-lowered",
      { hidden: true },
      [this.toolbar.element, this.verdict.element, this.debuggerBar.element, this.failure],
      h("div.jv-columns", this.source.element, this.traced.element, this.lowered.element),
      h(
        "div.jv-lower-half",
        h("div.jv-measured", this.plot.element, this.table.element),
        this.inspector.element,
      ),
    );
    root.append(this.element, this.notice);
  }

  get canAsk(): boolean {
    return this.connected && !!this.host.request && !!this.state.module;
  }

  get canRun(): boolean {
    return this.canAsk && this.state.module?.sampled === this.lowering.name;
  }

  get activity(): string {
    if (!this.connected) return "";
    return this.state.running ? ACTIVITIES[this.state.running] : (this.asked.find(Boolean) ?? "");
  }

  get next(): Kernel | undefined {
    const at = this.state.debugger;
    return at?.method === this.lowering.name ? this.lowering.kernels[at.position] : undefined;
  }

  update({ structure, ...state }: LoweredData): void {
    const before: State | undefined = this.state;
    this.state = state;
    if (structure) this.setStructure(structure);
    if (this.element.hidden) return;
    const hasMoved = placeOf(state.debugger) !== placeOf(before?.debugger);
    const measured = state.running && state.running !== before?.running;
    const wanted = hasMoved ? state.debugger?.method : (measured || !before) && this.newsMethod();
    const index = this.structure.methods.findIndex(({ name }) => name === wanted);
    const current = this.structure.methods.findIndex(({ name }) => name === this.lowering?.name);
    const isOpened = !!structure || (index >= 0 && index !== current);
    if (isOpened) this.open(Math.max(index >= 0 ? index : current, 0));
    this.lowering.measure(state);
    this.followMeasure(before);
    const wasMeasuring = before?.running && before.running !== "profile";
    const ended = !state.running && (wasMeasuring || differ(state.rows, before?.rows));
    if (hasMoved && state.debugger && this.isFollowing) this.follow(state.debugger);
    else if (hasMoved && state.debugger && !this.selection.length)
      this.show(this.stop(state.debugger));
    else if (!this.selection.length && (ended || !before)) this.show(this.fault());
    else if (isOpened) this.show(new Focus(this.lowering.find(this.focus.ids)));
    else this.draw();
  }

  setSelection(ids: number[]): void {
    const wasEmpty = !this.selection.length;
    this.selection = ids;
    this.isFollowing = false;
    if (this.element.hidden || (wasEmpty && !ids.length)) return;
    const owner = this.structure.methods.findIndex(({ handles }) => handles.id.includes(ids[0]));
    if (owner >= 0 && !this.lowering.handles.has(ids[0])) this.open(owner);
    this.show(new Focus(this.lowering.find(ids)));
  }

  disconnect(): void {
    this.connected = false;
    if (!this.element.hidden) this.draw();
  }

  dispose(): void {
    for (const part of [this.source, this.traced, this.lowered, this.plot, this.table])
      part.dispose();
  }

  pick(focus: Focus): void {
    this.selection = focus.ids;
    this.isFollowing = false;
    this.show(focus);
    this.host.select(this.selection);
  }

  ask(name: string, args: Record<string, unknown>, activity: string): void {
    void this.request(name, args, activity);
  }

  async debug(action: string, args: Record<string, unknown> = {}): Promise<void> {
    const activity = action === "resume" ? "Running" : "";
    const at = await this.request<DebuggerState | null>("debug", { action, ...args }, activity);
    if (at && MOVES.includes(action)) this.follow(at);
  }

  toggleBreakpoint(target: Target, existing: Target[]): void {
    for (const old of existing) void this.debug("clear", { target: old });
    if (!existing.length) void this.debug("break_at", { target });
  }

  private async request<Reply>(name: string, args: Record<string, unknown>, activity: string) {
    this.failure.hidden = true;
    this.asked.push(activity);
    if (activity) this.draw();
    try {
      return await this.host.request?.<Reply>(name, args);
    } catch (error) {
      const close = h("button.jv-link", { onclick: () => (this.failure.hidden = true) }, "Dismiss");
      fill(this.failure, h("span", (error as Error).message), close);
      this.failure.hidden = false;
    } finally {
      this.asked.splice(this.asked.indexOf(activity), 1);
      if (activity) this.draw();
    }
  }

  private setStructure(structure: Structure): void {
    const { methods, omitted } = (this.structure = structure);
    const kept = methods.reduce((sum, { kernels }) => sum + kernels.name.length, 0);
    const overview =
      `The notebook keeps only ${kept} of ${plural(kept + omitted, "kernel")}, ` +
      "those of most interest. Run the cell to see the rest, and the graphs.";
    fill(this.notice, methods.length ? overview : "This debug info has no graphs to show.");
    this.notice.hidden = methods.length > 0 && !omitted;
    this.element.hidden = !methods.length;
  }

  /** The method that has been measured, or is being. */
  private newsMethod(): string | undefined {
    const { module, rows } = this.state;
    const measured = this.structure.methods.find(({ handles }) =>
      handles.id.includes(rows[0]?.[0]),
    );
    return module?.sampled ?? measured?.name;
  }

  private open(index: number): void {
    const method = this.structure.methods[index];
    // A lite archive says nothing of the data that flows between its ops.
    const isWired = method.traced.links.length > 0;
    this.traced.load(method.traced, isWired);
    this.lowered.load(method.lowered, isWired);
    this.lowering = new Lowering(method, this.traced.pane.graph);
    this.lowering.measure(this.state);
    this.scale = new Scale(this.lowering, "kind");
    this.focus = new Focus(this.lowering.find(this.focus.ids));
    this.source.load();
    this.toolbar.load(index);
  }

  /** The colours turn to whatever was measured last. */
  private followMeasure(before: State | undefined): void {
    const { rows, times } = this.state;

    if (times.length && differ(times, before?.times)) this.measure = "time";
    const isOnErrors = this.measure === "error" || this.measure === "precision";
    if (rows.length && differ(rows, before?.rows) && !isOnErrors) this.measure = "own";
  }

  private follow(at: DebuggerState): void {
    this.pick(this.stop(at));
    this.isFollowing = true;
  }

  private stop(at: DebuggerState): Focus {
    const kernel = kernelAt(at, this.lowering.kernels);
    return Focus.onKernels(kernel ? [kernel] : []);
  }

  private fault(): Focus {
    const culprit = this.lowering.culprit();
    return Focus.onKernels(culprit?.accuracy && culprit.accuracy.own > TOLERANCE ? [culprit] : []);
  }

  private show(focus: Focus): void {
    this.focus = focus;
    for (const part of [this.traced, this.lowered, this.source, this.table]) part.showFocus();
    this.draw();
  }

  private draw(): void {
    const { hasErrors, totalTime, kernels } = this.lowering;
    const available: Measure[] = ["kind"];
    if (kernels.some(({ precision }) => precision)) available.push("precision");
    if (totalTime !== undefined) available.push("time");
    if (hasErrors) available.push("error", "own");
    const measure = available.find((candidate) => candidate === this.measure);
    this.scale = new Scale(this.lowering, measure ?? (hasErrors ? "own" : "kind"));
    this.toolbar.draw(available);
    const { verdict, debuggerBar, source, traced, lowered, plot, table, inspector } = this;
    for (const part of [verdict, debuggerBar, source, traced, lowered, plot, table, inspector]) {
      part.draw();
    }
  }
}

function differ(now: unknown, before: unknown): boolean {
  return JSON.stringify(now) !== JSON.stringify(before);
}

function placeOf(at: DebuggerState | null | undefined): string {
  return at ? `${at.position} ${at.reason}` : "";
}
