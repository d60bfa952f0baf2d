/** The live view of a cluster: lanes, a list of calls, and the chosen call. */
import { addStyle, fill, h } from "../base/dom";
import { formatTime, plural } from "../base/format";
import type { Host, View } from "../base/view";
import { Cancel } from "./cancel";
import css from "./cluster.css";
import { type Call, type ClusterData, durationOf, hostOf, type State, STATES, TONES } from "./data";
import { callDetails } from "./details";
import { Lanes } from "./lanes";

const MOST_KEPT_CALLS = 5000;
const MOST_LISTED_CALLS = 100;
/** A page that drew every update could fall behind, and hear of a Cancel long after. */
const REDRAW_MS = 250;
const COLUMNS = ["Call", "Sample", "Target", "Worker", "State", "Time"];

export class ClusterView implements View<ClusterData> {
  private title = h("span.jv-clip");
  private status = h("span.jv-badge");
  private filters = new Map<State, HTMLElement>();
  private cancel: Cancel;
  private redraw: ReturnType<typeof setTimeout> | undefined;
  private lanes = new Lanes((call) => this.pick(call.id));
  private rows = h("tbody");
  private more = h("div.jv-muted.jv-earlier");
  private details = h("div.jv-call");
  private element: HTMLElement;

  private calls = new Map<number, Call>();
  private data: Omit<ClusterData, "calls"> | null = null;
  private filter: State | null = null;
  private selected: number | null = null;
  private detailed: Call | null | undefined = null;
  private connected = true;

  constructor(
    root: HTMLElement,
    private host: Host,
  ) {
    addStyle(css);
    for (const state of STATES) {
      const attributes = { class: TONES[state], title: `List only ${state} calls` };
      const onclick = () => this.toggleFilter(state);
      this.filters.set(state, h("button.jv-badge", attributes, { onclick }));
    }
    this.cancel = new Cancel(host);
    // Not a click: an update may replace the row between the press and the release.
    this.rows.onpointerdown = ({ target }) => {
      const id = (target as Element).closest<HTMLElement>("tr")?.dataset.call;
      if (id) this.pick(Number(id));
    };
    const head = h(
      "thead",
      h(
        "tr",
        COLUMNS.map((name) => h("th", name)),
      ),
    );
    const list = h(
      "div.jv-call-list",
      { tabindex: 0, onkeydown: (event: KeyboardEvent) => this.onKey(event) },
      h("table.jv-table", head, this.rows),
      this.more,
    );
    const badges = [...this.filters.values()];
    this.element = h(
      "div.jv-cluster",
      h("div.jv-toolbar", this.title, this.status, h("span.jv-spacer"), badges, this.cancel.button),
      this.cancel.notice,
      this.lanes.element,
      h("div.jv-calls", list, this.details),
    );
    root.append(this.element);
  }

  update({ calls, ...data }: ClusterData, fresh: boolean): void {
    this.data = data;
    this.cancel.cluster = data.name;
    if (fresh) this.calls.clear();
    for (const call of calls) this.calls.set(call.id, call);
    this.forgetOldCalls();
    if (fresh) this.drawNews();
    else this.redraw ??= setTimeout(() => this.drawNews(), REDRAW_MS);
  }

  setSelection(ids: number[]): void {
    this.selected = ids[0] ?? null;
    this.lanes.select(this.selected);
    this.draw();
  }

  disconnect(): void {
    this.connected = false;
    this.draw();
  }

  dispose(): void {
    clearTimeout(this.redraw);
    this.lanes.dispose();
    this.element.remove();
  }

  /** Failures go last, since they are what people look for. */
  private forgetOldCalls(): void {
    for (const spareFailures of [true, false]) {
      for (const [id, { state }] of this.calls) {
        if (this.calls.size <= MOST_KEPT_CALLS) return;
        if (id !== this.selected && !(spareFailures && state === "failed")) this.calls.delete(id);
      }
    }
  }

  private pick(id: number): void {
    this.setSelection([id]);
    this.host.select([id]);
  }

  private toggleFilter(state: State): void {
    this.filter = this.filter === state ? null : state;
    const [newest] = this.listed();
    if (this.filter === "failed" && newest) this.pick(newest.id);
    else this.draw();
  }

  private onKey(event: KeyboardEvent): void {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    if (!step) return;
    event.preventDefault();
    event.stopPropagation();
    const listed = this.listed();
    const next = listed[listed.findIndex(({ id }) => id === this.selected) + step];
    if (next) this.pick(next.id);
  }

  private listed(): Call[] {
    const calls = [...this.calls.values()];
    return calls
      .filter(({ state }) => state === (this.filter ?? state))
      .sort((a, b) => b.id - a.id);
  }

  /** While nothing is selected, the view rests on this. */
  private latestFailure(): Call | undefined {
    return [...this.calls.values()].findLast(({ state }) => state === "failed");
  }

  private drawNews(): void {
    clearTimeout(this.redraw);
    this.redraw = undefined;
    if (this.data) this.lanes.update([...this.calls.values()], this.data);
    this.draw();
  }

  private draw(): void {
    if (!this.data) return;
    this.drawToolbar(this.data);
    const { counts, now } = this.data;
    const listed = this.listed().slice(0, MOST_LISTED_CALLS);
    fill(
      this.rows,
      listed.map((call) => this.row(call, now)),
    );
    const states = this.filter ? [this.filter] : [...STATES];
    const total = states.reduce((sum, s) => sum + counts[s], 0);
    const earlier = total - listed.length;
    fill(this.more, !total && "No calls yet.", earlier > 0 && plural(earlier, "earlier call"));
    const call = this.calls.get(this.selected ?? -1) ?? this.latestFailure();
    if (call === this.detailed) return;
    this.detailed = call;
    const hint = h("div.jv-muted", "Click a call, in a lane or in the list, to see it decoded.");
    fill(this.details, call ? callDetails(call, this.host) : hint);
  }

  private drawToolbar({
    address,
    status,
    workers,
    counts,
    maps,
  }: Omit<ClusterData, "calls">): void {
    const live = status === "open" && this.connected && !!this.host.request;
    fill(this.title, h("span.jv-title", "Cluster "), h("span.jv-muted.jv-mono", address));
    const open = plural(Object.keys(workers).length, "worker");
    fill(this.status, { open, closed: "closed", lost: "scheduler lost" }[status]);
    this.status.classList.toggle("jv-bad", status === "lost");
    for (const [state, badge] of this.filters) {
      badge.hidden = !counts[state] && state !== this.filter;
      badge.ariaPressed = String(state === this.filter);
      badge.textContent = `${counts[state].toLocaleString("en")} ${state}`;
    }
    this.cancel.button.hidden = !live || !(counts.pending || counts.running || maps);
  }

  private row(call: Call, now: number): HTMLElement {
    const seconds = durationOf(call, now);
    return h(
      "tr",
      { "data-call": call.id, class: call.id === this.selected ? "jv-selected" : "" },
      h("td.jv-muted", call.id),
      h("td", call.sample),
      h("td.jv-clip", { title: call.target }, call.target),
      h("td.jv-mono.jv-muted.jv-clip", call.worker && hostOf(call.worker)),
      h("td", h("span.jv-badge", { class: TONES[call.state] }, call.state)),
      h("td", seconds !== null && formatTime(seconds * 1e6)),
    );
  }
}
