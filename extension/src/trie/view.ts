/** The view of a `TrieCache` or a `Watch`. */
import { addStyle, type Child, fill, h } from "../base/dom";
import { plural } from "../base/format";
import type { Host, View } from "../base/view";
import {
  type Finding,
  isFork,
  type Op,
  type Run,
  runHolding,
  type Site,
  type TrieData,
} from "./data";
import { trainingPane } from "./norms";
import { clauses, findingsPane, forkPane, runPane, type SitedOp, source, stepPane } from "./panes";
import { forksAbove, withoutSpares } from "./spares";
import { StepGraph } from "./step-graph";
import { barOf, Timeline } from "./timeline";
import { type Choice, Tree } from "./tree";
import css from "./trie.css";

const TONES: Record<string, string> = {
  settled: "jv-good",
  unsettled: "jv-warn",
  unmarked: "jv-warn",
  "never settles": "jv-bad",
  "fell back": "jv-bad",
  stopped: "jv-bad",
  unchecked: "jv-warn",
  "not finite": "jv-warn",
};

const sited = (ops: Op[], sites: Site[]) => ops.map((op): SitedOp => [op, sites[op[3] ?? -1]]);

export class TrieView implements View<TrieData> {
  /** All that the feed sent, and what of it is shown. */
  private sent: TrieData | null = null;
  private data: TrieData | null = null;
  /** The runs whose spare branches show. */
  private opened = new Set<number>();
  /** The selected node. A fork is its last node before the branches. */
  private selected: { id: number; asFork: boolean } | null = null;
  private step: number | null = null;
  private finding: Finding | null = null;
  private fetched: { run: number; ops: SitedOp[] } | null = null;
  private connected = true;
  /** Redrawing the side pane between a press and its release would swallow the click. */
  private pressed = false;
  private tree = new Tree((choice) => this.choose(choice));
  private timeline = new Timeline((step) => this.onTimeline(step));
  private counters = h("span.jv-trie-counters");
  private verdict = h("div.jv-notice");
  private problem = h("div.jv-notice", { role: "alert", hidden: true });
  private cleared = h(
    "div.jv-notice",
    { hidden: true },
    "The trie was cleared. The counts, the verdict and the timeline still cover every step.",
  );
  private side = h("aside.jv-trie-side");
  private body = h("div.jv-trie-body", this.tree.element, this.side);
  private toolbar: HTMLElement;
  private graph: StepGraph;
  private hasShownFailure = false;
  private buttons = [
    h("button.jv-button", { onclick: () => this.attempt(this.exportDot()) }, "Export DOT"),
    h("button.jv-button", { onclick: () => this.attempt(this.host.request?.("clear")) }, "Clear"),
  ];

  constructor(
    root: HTMLElement,
    private host: Host,
  ) {
    addStyle(css);
    this.side.onpointerdown = () => (this.pressed = true);
    this.side.onpointerup = this.side.onpointerleave = () => (this.pressed = false);
    root.onkeydown = (event) => event.key === "Escape" && !this.graph.isOpen && this.choose(null);
    this.graph = new StepGraph(host, () => this.draw());
    const buttons = host.request && this.buttons;
    this.toolbar = h("div.jv-toolbar", this.counters, h("span.jv-spacer"), buttons);
    root.append(
      this.toolbar,
      this.problem,
      this.verdict,
      this.cleared,
      this.body,
      this.graph.element,
      this.timeline.element,
    );
  }

  update(data: TrieData): void {
    this.sent = data;
    this.open([]);
    this.fetched = null; // its counters are out of date
    this.draw();
    if (data.watch?.training?.failure && !data.live && !this.hasShownFailure) {
      this.hasShownFailure = true;
      // A notebook that was reopened has no kernel to ask, and still shows the verdict.
      this.graph.open().catch(() => this.graph.close());
    }
  }

  setSelection(ids: number[]): void {
    if (ids[0] === this.selected?.id) return;
    this.selected = ids.length ? { id: ids[0], asFork: true } : null;
    this.step = this.finding = null;
    if (this.sent) this.open(forksAbove(this.sent, runHolding(this.sent, ids[0])?.id));
    this.draw();
    if (this.choice) this.tree.reveal(this.choice.run);
  }

  disconnect(): void {
    this.connected = false;
    this.graph.disconnect();
    for (const button of this.buttons) button.disabled = true;
    this.draw();
  }

  dispose(): void {
    this.graph.dispose();
    this.tree.dispose();
  }

  private get run(): Run | undefined {
    return this.data && this.selected ? runHolding(this.data, this.selected.id) : undefined;
  }

  private get choice(): Choice | null {
    const { run, selected } = this;
    if (!run || !selected) return null;
    const asFork = selected.asFork && selected.id === run.last[0] && run.branches > 0;
    return { kind: asFork && (isFork(run) || !run.id) ? "fork" : "run", run: run.id };
  }

  private select(id: number | undefined, asFork = false): void {
    this.selected = id === undefined ? null : { id, asFork };
    this.host.select(id === undefined ? [] : [id]);
    this.draw();
  }

  private open(runs: number[]): void {
    for (const run of runs) this.opened.add(run);
    this.data = this.sent && withoutSpares(this.sent, this.opened);
  }

  private showMore(run: number): void {
    const before = this.data?.runs.length;
    this.open([run]);
    if (this.data?.runs.length !== before) return;
    if (this.host.request && this.connected) this.attempt(this.host.request("more", { run }));
    else this.tell("The other branches were not saved with this view.");
  }

  private choose(choice: Choice | null): void {
    if (choice?.kind === "more") this.showMore(choice.run);
    const run = this.data?.runs.find((other) => other.id === choice?.run);
    const asFork = choice?.kind !== "run" || run?.id === 0;
    this.step = this.finding = null;
    this.side.scrollTop = 0;
    this.select(asFork ? run?.last[0] : run?.id, asFork);
  }

  private get canOpenGraph(): boolean {
    return !!this.host.request && this.connected;
  }

  private onTimeline(step: number | null): void {
    const watch = this.data?.watch;
    const newest = barOf(watch?.timeline ?? [], watch?.training?.newest ?? null);
    const isNewest = newest !== undefined && newest === barOf(watch?.timeline ?? [], step);
    if (!isNewest) this.graph.close();
    this.chooseStep(step);
    if (isNewest && this.canOpenGraph && !this.graph.isOpen) this.attempt(this.graph.open());
  }

  /** Lights the step's path, and shows the fork where `node` leaves the others. */
  private chooseStep(step: number | null, finding: Finding | null = null): void {
    const { sent: data } = this;
    if (!data) return;
    const node = finding?.node ?? -1;
    const holder = runHolding(data, node);
    const fork = data.runs.find((run) => run.id === (holder?.id === node ? holder.parent : -1));
    const end = barOf(data.watch?.timeline ?? [], step)?.end;
    this.open([...forksAbove(data, holder?.id), ...forksAbove(data, end?.run)]);
    [this.step, this.finding, this.side.scrollTop] = [step, finding, 0];
    this.select(fork?.last[0], true);
    this.tree.reveal(holder?.id ?? end?.run ?? -1);
  }

  private draw(): void {
    const { data, choice } = this;
    if (!data) return;
    const { watch } = data;
    const bar = barOf(watch?.timeline ?? [], this.step);
    this.drawCounters(data);
    const { isOpen } = this.graph;
    this.toolbar.hidden = this.body.hidden = isOpen;
    this.timeline.element.hidden = !watch;
    this.timeline.element.classList.toggle("jv-trie-low", isOpen);
    this.verdict.hidden = !watch || isOpen;
    this.cleared.hidden = !watch?.cleared || isOpen;
    if (watch) {
      this.verdict.className = `jv-notice jv-trie-verdict ${TONES[watch.verdict.state] ?? ""}`;
      this.verdict.textContent = watch.verdict.text;
      this.timeline.draw(watch.timeline, this.step);
    }
    if (isOpen) return;
    this.tree.draw(data, { choice, path: bar ? bar.end : data.newest });
    if (this.pressed && data.live) return;
    const { scrollTop } = this.side;
    fill(this.side, this.sidePane(data));
    this.side.scrollTop = scrollTop;
  }

  private drawCounters(data: TrieData): void {
    const { hits, misses, watch } = data;
    const counter = (name: string, text: string, title?: string) =>
      h("span", { "data-counter": name, title }, text);
    const rate = Math.floor((1000 * hits) / (hits + misses)) / 10;
    fill(
      this.counters,
      h("span.jv-title", data.title),
      data.live && h("span.jv-badge.jv-live", this.connected ? "running" : "was running"),
      watch && counter("steps", plural(watch.steps, "step")),
      counter("hits", plural(hits, "hit")),
      counter("misses", `${misses.toLocaleString("en")} ${misses === 1 ? "miss" : "misses"}`),
      hits + misses > 0 && counter("rate", `${rate}% hit rate`),
      counter("nodes", plural(data.nodes, "node"), `At most ${plural(data.limit, "node")}`),
      data.evicted > 0 &&
        h("span.jv-badge.jv-warn", `${data.evicted.toLocaleString("en")} evicted`),
    );
  }

  private sidePane(data: TrieData): Child {
    const { run, choice, finding, host } = this;
    const bar = barOf(data.watch?.timeline ?? [], this.step);
    if (!bar && !(run && (run.id || run.branches))) {
      const training = data.watch?.training;
      const open = this.canOpenGraph ? () => this.attempt(this.graph.open()) : undefined;
      return [
        training && trainingPane(training, open),
        findingsPane(data, (picked) => this.chooseStep(picked.step, picked)),
      ];
    }
    const back = h("button.jv-link.jv-trie-back", { onclick: () => this.choose(null) }, "‹ Back");
    const note = finding && h("p.jv-trie-note", clauses(`${finding.steps}: ${finding.text}`));
    const story = finding ? [note, h("p.jv-muted", finding.mend)] : bar && stepPane(bar);
    if (!run) {
      const site = data.watch?.findings.find((now) => now.steps === finding?.steps)?.site;
      return [back, story, source(data.sites[site ?? -1], host)];
    }
    if (choice?.kind === "fork") return [back, story, forkPane(data, run, host)];
    const listed = sited(run.ops, data.sites);
    const ops = this.fetched?.run === run.id ? [...listed, ...this.fetched.ops] : listed;
    const canFetch = host.request && this.connected && !data.live;
    const pane = runPane(run, ops, host, {
      selected: this.selected?.id,
      cursor: data.cursor.id,
      onPick: (id) => this.select(id),
      onMore: canFetch ? () => this.attempt(this.fetch(run, ops)) : undefined,
    });
    return [back, pane];
  }

  private async fetch(run: Run, known: SitedOp[]): Promise<void> {
    const args = { run: run.id, start: known.length };
    const reply = await this.host.request?.<{ ops: Op[]; sites: Site[] }>("ops", args);
    if (!reply) return;
    const ops = [...known.slice(run.ops.length), ...sited(reply.ops, reply.sites)];
    this.fetched = { run: run.id, ops };
    this.draw();
  }

  private async exportDot(): Promise<void> {
    const text = (await this.host.request?.<string>("dot")) ?? "";
    const href = URL.createObjectURL(new Blob([text], { type: "text/vnd.graphviz" }));
    h("a", { href, download: "trie.dot" }).click();
    URL.revokeObjectURL(href);
  }

  private attempt(action: Promise<unknown> | undefined): void {
    this.tell(action && this.data?.live ? "This waits for the cell to end." : "");
    action?.then(
      () => this.tell(""),
      (error: unknown) => this.tell(String(error), true),
    );
  }

  private tell(text: string, isFailure = false): void {
    this.problem.textContent = text;
    this.problem.hidden = !text;
    this.problem.classList.toggle("jv-bad", isFailure);
  }
}
