/** The pane that describes the selection, or the whole trace when there is none. */
import { type Child, fill, h } from "../base/dom";
import { formatBytes, formatCount, formatNumber, formatTime, plural } from "../base/format";
import type { Host } from "../base/view";
import { CATEGORY_NAMES } from "../graph/categories";
import { type GraphUpdate, typeText } from "../graph/data";
import { namesOf } from "../graph/faces";
import { isInBody, runsOf, runsText } from "../graph/flows";
import type { Item } from "../graph/item";
import type { GraphPane } from "../graph/pane";
import { AttentionSection } from "./attention";
import { errorText } from "./failure";
import { type Fact, facts, nodeLink, nodeList, section } from "./parts";
import { clockOf, harmTest, type Run } from "./run";
import { SourceSection } from "./source";
import { ValueSection } from "./value";
import { replayDetails } from "./verdict";
import type { Zeroing } from "./zeroing";

/** A value that may take longer than this to compute again waits for a click. */
const QUICK_REPLAY_US = 2e6;
const MOST_OPERANDS = 12;

const MEANINGS: Record<string, string> = {
  guard: "The program read this answer and went on by it. Replay checks that it is the same.",
  escape: "The data went to code that jitviz cannot see. Replay passes only if it is unchanged.",
  constant: "Baked in: replay uses this array as it was when traced.",
  parameter: "Held by reference: replay reads it as it is then.",
  "flow.carried": "Carried from round to round. In the first, it is its argument.",
  "flow.row": "Each round gets the next slice of its argument.",
  "flow.round": "The number of the round, from 0.",
};

function heading(title: string, subtitle: string, aside = "", action: Child = null): HTMLElement {
  return h(
    "header",
    h("div.jv-pair", h("span.jv-title", title), h("span.jv-muted", aside)),
    (subtitle || action) && h("div.jv-subtitle", h("div.jv-muted.jv-message", subtitle), action),
  );
}

export class Details {
  readonly element = h("div.jv-details");
  private source: SourceSection;
  private shown: unknown[] = [];

  constructor(
    private pane: GraphPane,
    private host: Host,
    private zeroing: Zeroing,
    private openSubgraph: (graph: GraphUpdate) => void,
  ) {
    this.source = new SourceSection(pane, host);
  }

  /** Leaves the pane alone unless what it describes has changed, so that it can be read mid-run. */
  draw(run: Run | null, connected: boolean): void {
    const { selection, current, outline, graph } = this.pane;
    const subject = selection.length ? [selection[0], selection.length, current?.key] : [outline];
    const shown = [...subject, graph, run?.running, connected];
    if (shown.every((part, index) => part === this.shown[index])) return;
    if (shown[0] !== this.shown[0] && selection.length) this.element.scrollTop = 0;
    this.shown = shown;
    if (current?.isGroup) fill(this.element, this.group(current, run, connected));
    else if (selection.length === 1) fill(this.element, this.node(selection[0], run, connected));
    else if (selection.length) fill(this.element, this.several(selection));
    else fill(this.element, this.whole(run));
  }

  private totals(item: Item, run: Run | null): Fact[] {
    const { outline } = this.pane;
    const { ops, parameters, flops, bytes } = outline.summaryOf(item);
    const time = outline.timeOf(item);
    const share = item.parent
      ? ` · ${formatNumber((100 * time) / outline.timeOf(outline.root), 2)}%`
      : "";
    return [
      ["Ops", ops.toLocaleString("en")],
      parameters && ["Parameters", formatCount(parameters)],
      time && [clockOf(run).total, formatTime(time) + share],
      flops && ["FLOPs", formatCount(flops)],
      bytes && ["Allocated", formatBytes(bytes)],
    ];
  }

  private whole(run: Run | null): Child {
    const { pane } = this;
    const { root } = pane.outline;
    const { categories } = pane.outline.summaryOf(root);
    const legend = Object.entries(CATEGORY_NAMES).map(([category, name]) => {
      const count = categories.get(category as keyof typeof CATEGORY_NAMES);
      const swatch = h("span.jv-swatch", { "data-category": category });
      return (
        !!count &&
        h("div.jv-pair", h("span", swatch, name), h("span.jv-muted", count.toLocaleString("en")))
      );
    });
    return [
      heading(namesOf(pane.graph, root)[0], "Click a node to see the line that made it."),
      facts(this.totals(root, run)),
      categories.size > 0 && section("Kinds of op", legend),
      replayDetails(pane, run),
    ];
  }

  private group(item: Item, run: Run | null, connected: boolean): Child {
    const { pane } = this;
    const { graph, outline } = pane;
    const [title, aside] = namesOf(graph, item);
    const scope = item.scope >= 0 ? graph.describeScope(item.scope) : null;
    const first = outline.order[item.start];
    const inner = graph.lineageOf(graph.scope[first]);
    const outer = item.lineage().findLast((group) => group.scope >= 0)?.scope ?? 0;
    // A repeat of scopes is shown where the first of them is called.
    const called = scope ? item.scope : inner[inner.indexOf(outer) + 1];
    const site = called === undefined ? -1 : graph.describeScope(called).site;
    const source = this.source.render(site >= 0 ? site : graph.stack[first]);
    const { weights } = outline.summaryOf(item);
    const output = outline.outputOf(item);
    const runs = runsText(graph, item.scope);
    const isForward = !graph.callOf(first).stage;
    const zero =
      output !== undefined && this.zero(output, isForward ? item.scope : -1, run, connected);
    return [
      heading(title, scope?.path === title ? "" : (scope?.path ?? ""), aside, zero),
      facts([
        item.repeats && ["Repeats", item.repeats.toLocaleString("en")],
        runs && ["In this run", runs],
        ...this.totals(item, run),
      ]),
      this.attention(outline.nodesOf(item), run, connected),
      source?.[0],
      output !== undefined && [
        section("Output", this.operand(output)),
        this.value(output, run, connected),
      ],
      weights.length > 0 &&
        section(
          "Weights",
          weights.slice(0, MOST_OPERANDS).map((n) => this.operand(n)),
        ),
      weights.length > MOST_OPERANDS &&
        h("div.jv-muted", `and ${weights.length - MOST_OPERANDS} more`),
      source?.[1],
    ];
  }

  private several(nodes: number[]): Child {
    const { graph } = this.pane;
    const time = nodes.reduce((sum, node) => sum + graph.time[node], 0);
    const stacks = [...new Set(nodes.map((node) => graph.stack[node]))].filter(
      (stack) => stack >= 0,
    );
    const source = this.source.render(
      stacks[0] ?? -1,
      stacks.map((stack) => graph.frames[stack]),
    );
    return [
      heading(plural(nodes.length, "node"), "", formatTime(time)),
      source?.[0],
      section("Selected", nodeList(this.pane, nodes)),
    ];
  }

  private operand(node: number, type = this.pane.graph.typeOf(node), output = 0): HTMLElement {
    const { graph } = this.pane;
    const weight = graph.weights.has(node) ? graph.weightOf(node) : node;
    const view = weight === node ? "" : `.${graph.titleOf(node)}`;
    const name =
      graph.titleOf(weight).split(".").slice(-2).join(".") + view + (output ? `[${output}]` : "");
    return h(
      "div.jv-pair",
      nodeLink(this.pane, node, name),
      h("span.jv-muted", type && typeText(type)),
    );
  }

  private arguments(node: number): Child {
    const { graph } = this.pane;
    const { operands } = graph.callOf(node);
    const inputs = graph.inputsOf(node);
    let next = 0;
    const rows = graph.argumentsOf(node).map(([name, text, count], position): Fact => {
      const own = operands.slice(next, next + Math.min(count, MOST_OPERANDS));
      const links = own.map(([output, type], at) =>
        this.operand(inputs[next + at], graph.types[type], output),
      );
      next += count;
      const more = count > own.length && h("div.jv-muted", `and ${count - own.length} more`);
      return [name || position, [text && h("div.jv-mono.jv-message", text), links, more]];
    });
    const writers = inputs.slice(operands.length);
    return [
      rows.length > 0 && section("Arguments", facts(rows)),
      writers.length > 0 && section("Reads memory written by", nodeList(this.pane, writers)),
    ];
  }

  private stageLinks(node: number): Child {
    const { pane } = this;
    const { graph } = pane;
    if (!graph.hasBackward) return null;
    if (graph.forward[node] >= 0)
      return section("Forward op", nodeList(pane, [graph.forward[node]]));
    const backward = graph.where((other) => graph.forward[other] === node);
    return backward.length > 0 && section("Backward ops", nodeList(pane, backward));
  }

  /** Whether a kernel holds the finished run. A saved notebook or a page has none. */
  private canAsk(run: Run | null, connected: boolean): boolean {
    return !!run && !run.running && connected && !!this.host.request;
  }

  private get isCostly(): boolean {
    const { outline } = this.pane;
    return outline.timeOf(outline.root) > QUICK_REPLAY_US;
  }

  private zero(node: number, scope: number, run: Run | null, connected: boolean): Child {
    const holds = !run?.obstacles.length && !run?.lacksWeights;
    const hasValue = this.pane.graph.callOf(node).outputs.length > 0;
    if (!this.canAsk(run, connected) || !holds || !hasValue) return null;
    if (isInBody(this.pane.graph, node)) return null;
    const title = "Run again with zeros for this value, and show what changes after it";
    const onclick = () => this.zeroing.start(node, scope);
    return h("button.jv-button", { title, onclick }, "Zero this");
  }

  /** The weights of the one attention among these nodes. */
  private attention(nodes: number[], run: Run | null, connected: boolean): Child {
    const all = new Set(run?.attention);
    const found = nodes.filter((node) => all.has(node));
    if (found.length !== 1 || !this.canAsk(run, connected)) return null;
    return section("Attention", new AttentionSection(this.host, found[0], this.isCostly).element);
  }

  private value(node: number, run: Run | null, connected: boolean): Child {
    const { kind, outputs } = this.pane.graph.callOf(node);
    if (!this.canAsk(run, connected) || !outputs.length) return null;
    if (!runsOf(this.pane.graph, node)) return null;
    const costly = kind === "op" && this.isCostly;
    return section("Value", new ValueSection(this.host, node, outputs.length, costly).element);
  }

  private node(node: number, run: Run | null, connected: boolean): Child {
    const { pane } = this;
    const { graph } = pane;
    const call = graph.callOf(node);
    const note = graph.notes.get(node) ?? {};
    const { path } = graph.describeScope(graph.scope[node]);
    const [min, max] = [run?.stats?.min[node], run?.stats?.max[node]];
    const [nan, inf] = run?.stats?.counts[node] ?? [0, 0];
    const harm = [
      nan && `${nan.toLocaleString("en")} NaN`,
      inf && `${inf.toLocaleString("en")} infinite`,
    ]
      .filter(Boolean)
      .join(", ");
    const isHarmed = !!harm && !!run && harmTest(run)(node);
    const cost = [
      call.flops && `${formatCount(call.flops)} FLOPs`,
      call.bytes && formatBytes(call.bytes),
    ];
    const source = this.source.render(graph.stack[node]);
    const readers = graph.readersOf(node);
    const meaning = MEANINGS[call.kind === "constant" || note.port ? call.op : call.kind];
    const runs = runsOf(graph, node);
    const { next = null, axis = null, reverse } = note.port ?? {};
    const subgraphs = note.subgraphs?.map((inner, index) =>
      h(
        "div",
        h(
          "button.jv-link",
          { onclick: () => this.openSubgraph(inner) },
          inner.name || `subgraph ${index}`,
        ),
      ),
    );
    // A scope with a single op is drawn as that op, and its path reads better than an id.
    const scope = pane.current?.node === node && !call.stage ? pane.current.scope : -1;
    const zero = this.zero(node, scope, run, connected);
    return [
      heading(
        graph.titleOf(node),
        (note.port ? "input of a body" : call.op) + (call.stage ? " · backward" : ""),
        `node ${graph.ids.of([node])[0]}`,
        zero,
      ),
      note.error && h("div.jv-notice.jv-bad", errorText(note.error)),
      typeof meaning === "string" && h("div.jv-notice", meaning),
      facts([
        note.expected && ["Gave", note.expected],
        call.kind === "op" &&
          !note.port &&
          note.label && ["Name", h("span.jv-message", note.label)],
        runs !== 1 && ["Ran", runs ? plural(runs, "time") : "not in this run"],
        next !== null && ["Next round", nodeLink(pane, next)],
        axis !== null && ["Axis", `${axis}${reverse ? ", from the end" : ""}`],
        call.outputs.length > 0 && [
          "Type",
          call.outputs.slice(0, MOST_OPERANDS).map((type) => h("div", typeText(graph.types[type]))),
        ],
        path && [
          "Scope",
          h(
            "span.jv-message",
            path.split(/(?<=\.)/).map((step) => [step, h("wbr")]),
          ),
        ],
        graph.time[node] && [
          clockOf(call.onDevice ? run : null).name,
          [formatTime(graph.time[node]), ...cost].filter(Boolean).join(" · "),
        ],
        typeof min === "number" && [
          runs > 1 ? "Range in all" : "Range",
          `${formatNumber(min)} to ${formatNumber(max ?? min)}`,
        ],
        harm && ["Not finite", h("span", { class: isHarmed ? "jv-alarm" : "" }, harm)],
      ]),
      this.attention([node], run, connected),
      source?.[0],
      subgraphs && section("Subgraphs", subgraphs),
      this.stageLinks(node),
      this.arguments(node),
      this.value(node, run, connected),
      readers.length > 0 && section("Read by", nodeList(pane, readers)),
      source?.[1],
    ];
  }
}
