/** The line under a trace's graph, and the notices above it. */
import { fill, h } from "../base/dom";
import { formatCount, formatTime, plural } from "../base/format";
import type { Graph } from "../graph/data";
import type { GraphPane } from "../graph/pane";
import { failureBanner, linesOf } from "./failure";
import { nodeLink, noticeList } from "./parts";
import { clockOf, type Run, type TraceData } from "./run";
import { NO_OPS, replayVerdict } from "./verdict";

const MOST_PATCHES = 6;
const STOPPED = "The kernel stopped, or is out of reach. This is the graph so far.";
const SAVED_EARLY =
  "This was saved before the run ended. A cell that is still running shows its graph when it ends.";

/** Of the whole graph, whichever pass is shown. */
function countParameters(graph: Graph): number {
  let count = 0;
  for (const weight of graph.weights) {
    if (graph.isParameter(weight)) count += graph.typeOf(weight)?.size ?? 0;
  }
  return count;
}

export class Status {
  readonly notices = h("div.jv-notices");
  readonly element = h("div.jv-status");
  private look = "";

  constructor(
    private pane: GraphPane,
    private hadKernel: boolean,
    private showReplay: () => void,
  ) {}

  draw({ run, notices }: Omit<TraceData, "graph">, connected: boolean): void {
    const { graph, outline } = this.pane;
    const parameters = countParameters(graph);
    const time = outline.timeOf(outline.root);
    const clock = clockOf(run);
    const live = !!run?.running && connected;
    const verdict = run && !run.running && replayVerdict(graph, run);
    const open = live && run?.openScope ? graph.describeScope(run.openScope).path : "";
    fill(
      this.element,
      live && h("span.jv-badge.jv-live", "Running"),
      h("span.jv-node-count", plural(run?.nodes ?? graph.size, "node")),
      parameters > 0 && h("span", `${formatCount(parameters)} parameters`),
      time > 0 && h("span", { title: clock.why }, `${formatTime(time)} ${clock.after}`),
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
    // The kernel's own notice says better why there are none.
    const isEmpty = verdict && verdict.why === NO_OPS && !notices.length;
    const look = JSON.stringify([
      notices,
      lost,
      isEmpty,
      run?.error,
      run?.nonfinite?.[0],
      run?.birth,
      run?.patched,
    ]);
    if (look === this.look) return;
    this.look = look;
    fill(
      this.notices,
      lost && h("div.jv-notice.jv-warn", this.hadKernel ? STOPPED : SAVED_EARLY),
      run?.error && failureBanner(graph, run.error, (nodes) => this.pane.pick(nodes)),
      !!run?.nonfinite?.length && this.nonfinite(run, run.nonfinite),
      run?.patched && this.patches(run.patched),
      isEmpty && h("div.jv-notice.jv-warn", NO_OPS),
      noticeList(notices),
    );
  }

  private patches(patched: [node: number, name: string][]): HTMLElement {
    const links = patched
      .slice(0, MOST_PATCHES)
      .map(([node, name], at) => [at > 0 && ", ", nodeLink(this.pane, node, name)]);
    const more = patched.length - links.length;
    return h("div.jv-notice.jv-patches", "Patched: ", links, more > 0 && ` and ${more} more`);
  }

  private nonfinite(run: Run, [birth]: number[]): HTMLElement {
    const { graph } = this.pane;
    const what = (run.birth?.isNan ?? run.stats?.counts[birth]?.[0]) ? "NaN" : "Infinity";
    const within = run.birth?.within ? `, in ${run.birth.within}` : "";
    const frame = graph.frames[graph.stack[birth]];
    const { kind, stage } = graph.callOf(birth);
    const verb =
      kind !== "op" ? "came in with" : stage ? "starts in the backward pass, in" : "starts in";
    // The line has the forward op, and no sign of the op that computes its gradient.
    const forward = graph.forward[birth];
    const of = forward >= 0 ? `, for the gradient of ${graph.titleOf(forward)}` : "";
    const place = kind === "op" && frame ? `, at ${graph.placeOf(frame)}` : "";
    return h(
      "div.jv-notice.jv-bad",
      { role: "alert" },
      h(
        "div.jv-pair",
        h("span.jv-message", `${what} ${verb} ${graph.titleOf(birth)}${of}${place}${within}`),
        h("button.jv-link", { onclick: () => this.pane.pick([birth]) }, "Show"),
      ),
      run.birth?.doubt && h("div.jv-message", run.birth.doubt),
      kind === "op" && frame && !graph.files[frame.file].own && linesOf(graph, birth),
    );
  }
}
