/** Two graphs side by side with one selection, coloured by error or by change of structure. */
import { addStyle, fill, h } from "../base/dom";
import { plural } from "../base/format";
import type { Host, View } from "../base/view";
import { typeText } from "../graph/data";
import type { Item } from "../graph/item";
import { GraphPane, type GraphUpdate, type Painter } from "../graph/pane";
import { failureBanner } from "../trace/failure";
import { noticeList } from "../trace/parts";
import traceCss from "../trace/trace.css";
import { type Change, type ChangeKind, ChangeList, type Pair, TONES } from "./changes";
import { Comparison, type ComparisonData } from "./comparison";
import css from "./diff.css";
import { ValueMode } from "./value-mode";

interface Side {
  /** What the user calls the trace, or "". */
  variable: string;
  error: string | null;
  notices: string[];
  patched?: number[];
}

/** What `jitviz.views.diff.feed` sends. */
export interface DiffData {
  graphs: Pair<GraphUpdate>;
  /** For each node on the left, its partner's id less its own, or null. */
  shifts: (number | null)[];
  changes: Change[];
  /** Older notebooks lack the rest. */
  sides?: Pair<Side>;
  /** What `changes` cannot tell. */
  notCompared?: string;
  values?: ComparisonData | null;
  /** Why there are no `values`. */
  noValues?: string;
  /** Whether the graphs are folded ones, whose structures were not aligned. */
  isOverview?: boolean;
}

const KINDS = Object.keys(TONES) as ChangeKind[];
const SIDES = [0, 1] as const;
const SIDE_NAMES = { structure: ["Before", "After"], values: ["First", "Second"] };
const NOT_KNOWN = "Values were compared only if both traces had statistics.";
const OVERVIEW =
  "The notebook keeps only an overview: folded graphs, and the worst pair of each stretch.";

type Mode = keyof typeof SIDE_NAMES;

export class DiffView implements View<DiffData> {
  private panes = SIDES.map(
    (side) =>
      new GraphPane({
        onSelect: (ids) => this.onSelect(side, ids),
        onToggle: (item) => this.mirrorFold(side, item),
      }),
  );
  private captions = SIDES.map(() => h("div.jv-caption"));
  private totals = h("div.jv-totals");
  private labels = SIDES.map(() => h("span.jv-side-label"));
  private notices = h("div.jv-notices");
  private list = new ChangeList((index) => this.pick(index));
  private buttons = [-1, 1].map((step) =>
    h(
      "button.jv-button",
      { onclick: () => this.pick(this.list.step(this.cursor, step)) },
      step < 0 ? "Previous" : "Next",
    ),
  );
  private toolbar = h("div.jv-toolbar", this.totals, h("span.jv-spacer"), this.buttons);
  private modes = h("div.jv-segments");
  private values: ValueMode;
  private mode: Mode = "structure";
  private data: DiffData | null = null;
  private changes: Change[] = [];
  private partners: Pair<Map<number, number>> = [new Map(), new Map()];
  private changeOf: Pair<Map<number, number>> = [new Map(), new Map()];
  private cursor = -1;
  /** The two sides can be aligned only once they have a size. */
  private sighting = new ResizeObserver(([{ contentRect }]) => {
    if (!contentRect.width) return;
    this.sighting.disconnect();
    if (this.mode === "values") this.values.reveal();
    else if (this.cursor >= 0) this.showChange(this.cursor);
  });

  constructor(
    private root: HTMLElement,
    private host: Host,
  ) {
    addStyle(traceCss);
    addStyle(css);
    const values = (this.values = new ValueMode(this.panes, host));
    values.banner.append(this.modes);
    root.addEventListener("keydown", (event) => this.mode === "values" && values.onKey(event));
    root.append(
      values.banner,
      this.toolbar,
      this.notices,
      values.plot.element,
      h(
        "div.jv-halves",
        SIDES.map((side) =>
          h(
            "div.jv-half",
            h("div.jv-half-head", this.labels[side], this.panes[side].breadcrumbs.element),
            this.panes[side].element,
            this.captions[side],
            values.sources[side],
          ),
        ),
        values.maps.element,
      ),
      this.list.element,
    );
    this.sighting.observe(root);
  }

  update(data: DiffData): void {
    const { graphs, shifts, changes } = data;
    const isFirst = !this.data || this.data.isOverview !== data.isOverview;
    this.data = data;
    const pairs = shifts.flatMap((shift, node) =>
      shift === null ? [] : [[node, node + shift] as const],
    );
    this.partners = [new Map(pairs), new Map(pairs.map(([left, right]) => [right, left]))];
    this.changes = changes;
    this.list.update(changes);
    for (const side of SIDES) {
      const covered = changes.flatMap(({ nodes }, at) =>
        nodes[side].map((node) => [node, at] as const),
      );
      this.changeOf[side] = new Map(covered);
      this.panes[side].update(graphs[side], true);
      this.panes[side].flush();
    }
    this.values.update(data.values ? new Comparison(data.values) : null);
    if (isFirst) return this.enter(data.values ? "values" : "structure");
    this.drawMode(data);
    this.draw();
  }

  setSelection(given: number[]): void {
    const ids = this.panes[0].graph.ids.nodesWith(given);
    // Until something is selected, the view rests on its first difference.
    const isResting = this.mode === "values" ? this.values.isAtStart : this.cursor === 0;
    if (!ids.length && isResting) return;
    this.panes[0].select(ids);
    if (this.mode === "values") this.values.follow(0, ids);
    else this.follow(0, ids);
  }

  disconnect(): void {
    this.values.maps.disconnect();
  }

  dispose(): void {
    this.sighting.disconnect();
    this.values.dispose();
    for (const pane of this.panes) pane.dispose();
  }

  private enter(mode: Mode): void {
    if (!this.data) return;
    this.mode = mode;
    this.drawMode(this.data);
    this.draw(); // the list takes its room before the graphs are aimed
    if (mode === "values") this.values.showStart();
    else if (this.changes.length) this.showChange(0);
    else this.follow(0, this.panes[0].selection);
  }

  private drawMode(data: DiffData): void {
    const { mode, values } = this;
    this.root.dataset.mode = mode;
    for (const side of SIDES) {
      const patched = new Map(data.sides?.[side].patched?.map((node) => [node, "patched"]));
      const byChange: Painter = (ids, item) => this.paint(side, ids, item);
      this.panes[side].paint(mode === "values" ? values.painter(side) : byChange, patched);
    }
    const button = (to: Mode, label: string) => {
      const onclick = () => {
        this.enter(to);
        this.host.select(this.panes[0].selectedIds);
      };
      return h("button", { "aria-pressed": String(mode === to), onclick }, label);
    };
    fill(this.modes, button("values", "Values"), button("structure", "Structure"));
    this.modes.hidden = !!data.isOverview;
    this.toolbar.hidden = mode === "values" || !!data.isOverview;
    for (const element of [...this.buttons, this.list.element]) {
      element.hidden = mode === "values" || !this.changes.length;
    }
    for (const caption of this.captions) caption.hidden = mode === "values";
    values.setHidden(mode !== "values");
    this.drawHead(data);
  }

  private paint(side: 0 | 1, ids: number[], item: Item) {
    const found = [...new Set(ids.flatMap((node) => this.changeOf[side].get(node) ?? []))];
    if (!found.length) return null;
    const causes = found.filter((at) => typeof this.changes[at].follows !== "number");
    if (!causes.length) return { colour: "var(--jv-wire)", note: "follows" };
    const isWhole = ids.every((node) => this.changeOf[side].has(node)) || !item.isGroup;
    const kind = isWhole ? this.changes[causes[0]].change : "changed";
    return {
      colour: `var(--${TONES[kind]})`,
      note: isWhole ? kind : plural(causes.length, "change"),
    };
  }

  private onSelect(side: 0 | 1, ids: number[]): void {
    if (this.mode === "values") this.values.follow(side, ids);
    else this.follow(side, ids);
    this.host.select(this.panes[0].selectedIds);
  }

  /** Selects the partners on the other side, or else shows where they would have been. */
  private follow(side: 0 | 1, ids: number[]): void {
    const other = this.panes[1 - side];
    const partners = ids.flatMap((node) => this.partners[side].get(node) ?? []);
    other.select(partners.sort((a, b) => a - b));
    const pair = this.nearestPair(side, ids);
    if (pair) other.alignWith(this.panes[side], ...pair);
    const changes = new Set(ids.flatMap((node) => this.changeOf[side].get(node) ?? []));
    this.cursor = changes.size === 1 ? [...changes][0] : -1;
    this.draw();
  }

  /** The node that has a partner and ran nearest to the first op of these, and that partner. */
  private nearestPair(side: 0 | 1, ids: number[]): Pair<number> | undefined {
    const { graph } = this.panes[side];
    const node = ids.find((id) => !graph.weights.has(id)) ?? ids[0];
    for (let distance = 0; ids.length && distance < graph.size; distance++) {
      for (const near of [node - distance, node + distance]) {
        const partner = this.partners[side].get(near);
        if (partner !== undefined && !graph.weights.has(near)) return [near, partner];
      }
    }
    return undefined;
  }

  private mirrorFold(side: 0 | 1, item: Item): void {
    const [pane, other] = [this.panes[side], this.panes[1 - side]];
    const ops = pane.outline.order.slice(item.start, item.end);
    const partner = ops
      .map((node) => this.partners[side].get(node))
      .find((node) => node !== undefined);
    const alike = (group: Item | null) =>
      group?.lineage().filter(({ kind }) => kind === item.kind) ?? [];
    const twin = alike(other.outline.itemOf(partner ?? -1))[alike(item).length - 1];
    if (twin && other.scene.shapes.has(twin.key)) other.setOpen(twin, pane.isOpen(item));
  }

  private showChange(index: number): void {
    const { node, nodes } = this.changes[index];
    const side = node[0] === null ? 1 : 0;
    this.panes[side].select(nodes[side]);
    this.panes[side].centreOn(node[side] ?? 0);
    this.follow(side, nodes[side]);
  }

  private pick(index: number): void {
    this.showChange(index);
    this.host.select(this.panes[0].selectedIds);
  }

  private drawHead(data: DiffData): void {
    const { sides, values, noValues, notCompared = NOT_KNOWN } = data;
    const names = SIDE_NAMES[this.mode];
    // Equal statistics may speak for the values only where nothing was tried that knows better.
    const isByStatistics = !notCompared && !values && !noValues;
    const heads = [...this.list.folds.keys()].map((index) => this.changes[index]);
    const badges = KINDS.map((kind) => {
      const count = heads.filter(({ change }) => change === kind).length;
      return (
        count > 0 &&
        h("span.jv-badge", { class: TONES[kind] }, `${count.toLocaleString("en")} ${kind}`)
      );
    });
    const none = isByStatistics ? "No differences" : "Same structure";
    const folded = this.changes.length - heads.length;
    fill(
      this.totals,
      h("span.jv-title", heads.length ? plural(heads.length, "difference") : none),
      badges,
      folded > 0 && h("span.jv-muted.jv-clip", `and ${folded.toLocaleString("en")} folded`),
      !heads.length &&
        isByStatistics &&
        h("span.jv-muted.jv-clip", "Ops were compared by their ranges and counts."),
    );
    for (const side of SIDES) {
      fill(
        this.labels[side],
        h("span.jv-badge", names[side]),
        h("b.jv-clip", sides?.[side].variable),
      );
    }
    const failures = sides?.map(({ error }, side) => {
      const pane = this.panes[side];
      const show = (nodes: number[]) => pane.pick(nodes);
      return error && failureBanner(pane.graph, error, show, `${names[side]}: `);
    });
    const notices = (sides ?? []).flatMap(({ notices }, side) =>
      notices.map((notice) => `${names[side]}: ${notice}`),
    );
    const unseen = values ? [...values.leftOut] : [noValues || notCompared];
    if (data.isOverview) unseen.push(OVERVIEW);
    fill(this.notices, failures, noticeList([...unseen, ...notices].filter(Boolean)));
  }

  private draw(): void {
    if (this.mode === "values") return;
    for (const side of SIDES) this.drawCaption(side);
    this.list.draw(
      this.panes.map(({ graph }) => graph),
      this.cursor,
    );
  }

  private drawCaption(side: 0 | 1): void {
    const { graph, selection } = this.panes[side];
    const isMain = (id: number) => id === this.changes[this.cursor]?.node[side];
    const node =
      selection.find(isMain) ?? selection.find((id) => !graph.weights.has(id)) ?? selection[0];
    if (node === undefined) {
      return fill(this.captions[side], h("span.jv-muted", plural(graph.size, "node")));
    }
    const [frame, type] = [graph.frames[graph.stack[node]], graph.typeOf(node)];
    const place = frame && graph.placeOf(frame).split("/").at(-1);
    fill(
      this.captions[side],
      h(
        "div.jv-pair",
        h("span.jv-clip", h("b", graph.titleOf(node)), " ", type && typeText(type)),
        h("span.jv-muted.jv-clip", place),
      ),
      frame && h("div.jv-mono.jv-clip", { title: graph.textOf(frame) }, graph.textOf(frame)),
    );
  }
}
