/** The line under a trace's graph, and the notices above it. */
import { fill, h } from "../base/dom";
import { formatCount, formatTime, plural } from "../base/format";
import type { GraphPane } from "../graph/pane";
import type { Run, TraceData } from "./run";
import { replayVerdict } from "./verdict";

const STOPPED = "The kernel stopped, or is out of reach. This is the graph so far.";
const SAVED_EARLY =
  "This was saved before the run ended. A cell that is still running shows its graph when it ends.";

/** In a run that failed, the last node with an error is the one that ended it. */
export function failurePoint({ graph }: GraphPane): number[] {
  const failed = [...graph.notes].findLast(([, note]) => note.error)?.[0];
  return failed === undefined ? [] : [failed];
}

export class Status {
  readonly notices = h("div");
  readonly element = h("div.jv-status");
  private look = "";

  constructor(
    private pane: GraphPane,
    private hadKernel: boolean,
    private showReplay: () => void,
  ) {}

  draw({ run, notices }: Omit<TraceData, "graph">, connected: boolean): void {
    const { graph, outline } = this.pane;
    const { parameters } = outline.summaryOf(outline.root);
    const time = outline.timeOf(outline.root);
    const live = !!run?.running && connected;
    const verdict = run && !run.running && replayVerdict(this.pane, run);
    const open = live && run?.openScope ? graph.describeScope(run.openScope).path : "";
    fill(
      this.element,
      live && h("span.jv-badge.jv-live", "Running"),
      h("span.jv-node-count", plural(run?.nodes ?? graph.size, "node")),
      parameters > 0 && h("span", `${formatCount(parameters)} parameters`),
      time > 0 && h("span", `${formatTime(time)} in ops`),
      h("span.jv-spacer"),
      open && h("span.jv-clip", open),
      verdict &&
        h(
          "button.jv-badge.jv-verdict",
          { class: verdict.tone, title: verdict.why, onclick: this.showReplay },
          verdict.text,
        ),
    );
    const lost = !!run?.running && !connected;
    const look = JSON.stringify([notices, lost, run?.error, run?.nonfinite?.[0]]);
    if (look === this.look) return;
    this.look = look;
    fill(
      this.notices,
      lost && h("div.jv-notice.jv-warn", this.hadKernel ? STOPPED : SAVED_EARLY),
      notices.map((notice) => h("div.jv-notice.jv-warn", notice)),
      run?.error && this.alarm(run.error.split("\n")[0], failurePoint(this.pane)),
      !!run?.nonfinite?.length && this.nonfinite(run, run.nonfinite),
    );
  }

  private nonfinite(run: Run, [birth]: number[]): HTMLElement {
    const { graph } = this.pane;
    const what = run.stats?.counts[birth]?.[0] ? "NaN" : "Infinity";
    const frame = graph.frames[graph.stack[birth]];
    const { kind, stage } = graph.callOf(birth);
    const verb =
      kind !== "op" ? "came in with" : stage ? "starts in the backward pass, in" : "starts in";
    const place = kind === "op" && frame ? `, at ${graph.placeOf(frame)}` : "";
    return this.alarm(`${what} ${verb} ${graph.titleOf(birth)}${place}`, [birth]);
  }

  private alarm(text: string, nodes: number[]): HTMLElement {
    const show = h("button.jv-link", { onclick: () => this.pane.pick(nodes) }, "Show");
    const message = h("span.jv-clip", { title: text }, text);
    return h("div.jv-notice.jv-bad.jv-pair", { role: "alert" }, message, nodes.length > 0 && show);
  }
}
