/** The debug-handle view: source, traced graph, lowered graph and handles, with one selection. */
import { addStyle, fill, h } from "../base/dom";
import { plural } from "../base/format";
import type { Host, View } from "../base/view";
import type { Frame } from "../graph/data";
import traceCss from "../trace/trace.css";
import { BreakBar } from "./breaks";
import { ChoicesPlot } from "./choices";
import { CodeColumn } from "./code";
import { Columns } from "./columns";
import type { Context } from "./context";
import type {
  Ability,
  DebuggerState,
  LoweredData,
  MethodVerdict,
  State,
  Structure,
  Target,
} from "./data";
import { DebuggerBar, kernelAt } from "./debugger";
import { Failure } from "./failure";
import { LoweredColumn, TracedColumn } from "./graphs";
import { Inspector } from "./inspector";
import css from "./lowered.css";
import { Focus, type Kernel, Lowering } from "./lowering";
import { type Measure, Scale, TOLERANCE } from "./measures";
import { Plot } from "./plot";
import { SourceColumn } from "./source";
import { HandleTable } from "./table";
import { Toolbar } from "./toolbar";
import { type FirstFormat, upgrade } from "./upgrade";
import { VerdictBar } from "./verdict";

const ACTIVITIES = { compare: "Comparing", profile: "Profiling", fit_precision: "Fitting" };
const WAITING = "Waiting for the running cell";
/** An idle notebook takes up a request sooner. */
const PATIENCE_MS = 1000;
const OF_A_METHOD = [
  "compare",
  "profile",
  "fit",
  "use",
  "forget",
  "keep",
  "choose",
  "show",
  "undo",
];
const MOVES = ["open", "step", "step_over", "resume", "restart"];

export class LoweredView implements View<LoweredData>, Context {
  // These are set by the first update that has a method, before anything is drawn.
  structure!: Structure;
  state!: State;
  lowering!: Lowering;
  scale!: Scale;
  focus = new Focus();

  private toolbar: Toolbar;
  private verdictBar = new VerdictBar(this);
  private debuggerBar = new DebuggerBar(this);
  private source: SourceColumn;
  private traced = new TracedColumn(this);
  private lowered = new LoweredColumn(this);
  private code = new CodeColumn(this);
  private breakBar = new BreakBar(this);
  private columns: Columns;
  private plot = new Plot(this);
  private choices = new ChoicesPlot(this);
  private table = new HandleTable(this);
  private inspector = new Inspector(this);
  private notice = h("div.jv-notice", { hidden: true });
  private failure = new Failure();
  private element: HTMLElement;

  private connected = true;
  private asked = new Set<{ activity: string; isLate: boolean }>();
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
    this.columns = new Columns([
      ["Source", this.source.element],
      ["Traced", this.traced.element],
      ["Lowered", this.lowered.element],
      ["Code", this.code.element],
    ]);
    this.toolbar = new Toolbar(this, {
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
      [
        this.toolbar.element,
        this.verdictBar.element,
        this.breakBar.element,
        this.debuggerBar.element,
        this.failure.element,
      ],
      this.columns.element,
      h(
        "div.jv-lower-half",
        h("div.jv-measured", this.choices.elements, this.plot.element, this.table.element),
        this.inspector.element,
      ),
    );
    root.append(this.element, this.notice);
  }

  get canAsk(): boolean {
    return this.connected && !!this.host.request && !!this.state.module;
  }

  get verdict(): MethodVerdict {
    const method = this.lowering.name;
    const none: MethodVerdict = {
      method,
      output: [],
      before: [],
      trials: [],
      fit: null,
      samples: null,
    };
    return this.state.verdicts.find((verdict) => verdict.method === method) ?? none;
  }

  get canRun(): boolean {
    return this.canAsk && (!!this.lowering.compiled || !!this.verdict.samples?.inUse.count);
  }

  can(ability: Ability): boolean {
    return this.canRun && !this.state.module?.lacks?.includes(ability);
  }

  reveal(frame: Frame): void {
    this.source.show(frame);
  }

  get activity(): string {
    if (!this.connected) return "";
    const { running, module } = this.state;
    const asked = [...this.asked];
    if (asked.some(({ isLate }) => isLate) && !module?.isAnswering) return WAITING;
    return running ? ACTIVITIES[running] : (asked.find(({ activity }) => activity)?.activity ?? "");
  }

  get next(): Kernel | undefined {
    const at = this.state.debugger;
    return at?.method === this.lowering.name ? this.lowering.kernels[at.position] : undefined;
  }

  update(data: LoweredData | FirstFormat): void {
    const { structure, ...state } = upgrade(data);
    const before: State | undefined = this.state;
    this.state = state;
    if (structure) this.setStructure(structure);
    if (this.element.hidden) return;
    const hasMoved = placeOf(state.debugger) !== placeOf(before?.debugger);
    // The view's own buttons measure every method, and leave it on the one that it shows.
    const isOwnDoing = before && (this.asked.size || structure);
    const isNews = !isOwnDoing && (state.running || differ(state.verdicts, before?.verdicts));
    const wanted = (hasMoved && state.debugger?.method) || (isNews && state.method);
    const index = this.structure.methods.findIndex(({ name }) => name === wanted);
    const current = this.structure.methods.findIndex(({ name }) => name === this.lowering?.name);
    const isOpened = !!structure || (index >= 0 && index !== current);
    if (isOpened) this.open(Math.max(index >= 0 ? index : current, 0));
    this.lowering.measure(state);
    this.followMeasure(before);
    const wasMeasuring = before?.running && before.running !== "profile";
    const ended = !state.running && (wasMeasuring || differ(state.rows, before?.rows));
    if (hasMoved && state.debugger && (this.isFollowing || state.debugger.reason === "error"))
      this.follow(state.debugger);
    else if (hasMoved && state.debugger && !this.selection.length)
      this.show(this.stop(state.debugger));
    else if (!this.selection.length && (ended || !before || (isOpened && !structure)))
      this.show(this.fault());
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
    for (const part of [
      this.source,
      this.traced,
      this.lowered,
      this.plot,
      this.choices,
      this.table,
    ])
      part.dispose();
  }

  openMethod(name: string): void {
    this.open(this.structure.methods.findIndex((method) => method.name === name));
    this.pick(new Focus());
    this.show(this.fault());
  }

  pick(focus: Focus): void {
    this.selection = focus.ids;
    this.isFollowing = false;
    this.show(focus);
    this.host.select(this.selection);
  }

  ask(name: string, args: Record<string, unknown>, activity: string): void {
    const method = OF_A_METHOD.includes(name) ? { method: this.lowering.name } : {};
    void this.request(name, { ...args, ...method }, activity);
  }

  async debug(action: string, args: Record<string, unknown> = {}): Promise<void> {
    const activity = action === "resume" ? "Running" : "";
    const at = await this.request<DebuggerState | null>(
      "debug",
      { action, method: this.lowering.name, ...args },
      activity,
    );
    if (at && MOVES.includes(action)) this.follow(at);
  }

  toggleBreakpoint(target: Target, existing: Target[]): void {
    for (const old of existing) void this.debug("clear", { target: old });
    if (!existing.length) void this.debug("break_at", { target });
  }

  private async request<Reply>(name: string, args: Record<string, unknown>, activity: string) {
    this.failure.hide();
    const asked = { activity, isLate: false };
    const timer = setTimeout(() => {
      asked.isLate = !this.state.module?.isAnswering;
      this.draw();
    }, PATIENCE_MS);
    this.asked.add(asked);
    if (activity) this.draw();
    try {
      return await this.host.request?.<Reply>(name, args);
    } catch (error) {
      this.failure.show((error as Error).message);
    } finally {
      clearTimeout(timer);
      this.asked.delete(asked);
      if (activity || asked.isLate) this.draw();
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

  private open(index: number): void {
    const method = this.structure.methods[index];
    // A lite archive says nothing of the data that flows between its ops.
    const isWired = method.traced.links.length > 0;
    const isAnother = !!this.lowering && method.name !== this.lowering.name;
    this.traced.load(method.traced, isWired, isAnother);
    this.lowered.load(method.lowered, isWired, isAnother);
    this.lowering = new Lowering(method, this.traced.pane.graph);
    this.lowering.measure(this.state);
    this.scale = new Scale(this.lowering, "kind");
    this.focus = new Focus(this.lowering.find(this.focus.ids));
    this.source.load();
    this.code.load();
    this.breakBar.load();
    this.element.classList.toggle("jv-compiled", !!method.compiled);
    this.columns.load();
    this.toolbar.load(index);
  }

  /** The colours turn to whatever was measured last. */
  private followMeasure(before: State | undefined): void {
    const { rows, times, eagerTimes } = this.state;

    if (times.length && differ(times, before?.times))
      this.measure = eagerTimes?.length ? "gain" : "time";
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
    if (!culprit?.accuracy || culprit.accuracy.own <= TOLERANCE) return new Focus();
    const blamed = this.lowering.blamed(culprit);
    return blamed ? new Focus([blamed]) : Focus.onKernels([culprit]);
  }

  private show(focus: Focus): void {
    this.focus = focus;
    for (const part of [this.traced, this.lowered, this.source, this.code, this.table])
      part.showFocus();
    this.draw();
  }

  private draw(): void {
    const { hasErrors, totalTime, kernels } = this.lowering;
    const available: Measure[] = ["kind"];
    if (kernels.some(({ precision }) => precision)) available.push("precision");
    if (totalTime !== undefined) available.push("time");
    if (this.lowering.totalEagerTime !== undefined) available.push("gain");
    if (hasErrors) available.push("error", "own");
    const measure = available.find((candidate) => candidate === this.measure);
    this.scale = new Scale(this.lowering, measure ?? (hasErrors ? "own" : "kind"));
    this.toolbar.draw(available);
    this.breakBar.draw();
    this.choices.draw();
    const { verdictBar, debuggerBar, source, traced, lowered, plot, table, inspector } = this;
    for (const part of [verdictBar, debuggerBar, source, traced, lowered, plot, table, inspector]) {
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
