/** The trie as boxes, top down. A box keeps its element across updates, and so its focus. */
import { Camera, type Rect } from "../base/camera";
import { fill, h, iconButton, svg } from "../base/dom";
import { formatCount, plural, shorten } from "../base/format";
import { childrenOf, hitsOf, isFork, type Op, type Place, type Run, type TrieData } from "./data";

const WIDTH = 176;
const STUB_WIDTH = 104;
const GAP_X = 14;
const GAP_Y = 46;
const ROW = 18;
const PILL = 22;
const MOST_ROWS = 4;
const LONGEST_CAPTION = 26;
const READABLE_SCALE = 0.62;

export type Choice = { kind: "run" | "fork" | "more"; run: number };

export interface Emphasis {
  choice: Choice | null;
  path: Place | null;
}

interface Placed extends Rect {
  run: Run;
  /** Where its edges start: below the fork's pill, if it has one. */
  bottom: number;
  stub?: Rect;
}

const middle = (rect: Rect) => rect.x + rect.width / 2;

function layOut(data: TrieData): { placed: Map<number, Placed>; bounds: Rect } {
  const spans = new Map<number, number>();
  const spanOf = (run: Run) => spans.get(run.id) ?? WIDTH;
  const children = new Map(data.runs.map((run) => [run.id, childrenOf(data, run)]));
  const below = (run: Run) => children.get(run.id) ?? [];
  const hasStub = (run: Run) => run.branches > below(run).length;
  const spanBelow = (run: Run) =>
    below(run).reduce((sum, child) => sum + spanOf(child) + GAP_X, -GAP_X) +
    (hasStub(run) ? STUB_WIDTH + GAP_X : 0);
  // Parents come before their children.
  for (const run of data.runs.toReversed()) spans.set(run.id, Math.max(WIDTH, spanBelow(run)));
  const corners = new Map<number, { left: number; y: number }>();
  const placed = new Map<number, Placed>();
  let lowest = 0;
  for (const run of data.runs) {
    const { left, y } = corners.get(run.id) ?? { left: 0, y: 0 };
    const centre = left + spanOf(run) / 2;
    const width = run.id ? WIDTH : 64;
    const height = run.id ? Math.min(run.count, MOST_ROWS) * ROW + 10 : PILL;
    const bottom = y + height + (isFork(run) ? PILL + 8 : 0);
    const box: Placed = { run, x: centre - width / 2, y, width, height, bottom };
    let next = centre - spanBelow(run) / 2;
    for (const child of below(run)) {
      corners.set(child.id, { left: next, y: bottom + GAP_Y });
      next += spanOf(child) + GAP_X;
    }
    if (hasStub(run)) box.stub = { x: next, y: bottom + GAP_Y, width: STUB_WIDTH, height: PILL };
    placed.set(run.id, box);
    lowest = Math.max(lowest, box.stub ? box.stub.y + PILL : bottom);
  }
  return { placed, bounds: { x: 0, y: 0, width: spanOf(data.runs[0]), height: lowest } };
}

function opRow([, name, hits]: Op): HTMLElement {
  return h(
    "span.jv-trie-op",
    h("span.jv-clip", name),
    h("span.jv-trie-hits", { title: plural(hits, "hit") }, hits < 1e5 ? hits : formatCount(hits)),
  );
}

function face(run: Run): (HTMLElement | string)[] {
  if (!run.id) return ["start"];
  if (run.count <= MOST_ROWS) return run.ops.map(opRow);
  const between = h("span.jv-trie-op.jv-muted", `⋮ ${plural(run.count - 3, "more op")}`);
  return [...run.ops.slice(0, 2).map(opRow), between, opRow(run.last)];
}

/** What tells a branch from the others that start with the same op, such as a shape. */
function distinction(data: TrieData, run: Run, parent: Run): string {
  const twins = childrenOf(data, parent).filter((other) => other.ops[0][1] === run.ops[0][1]);
  const keys = twins.map((twin) => new Map(twin.key));
  const [, text] = run.key.find(([name, own]) => keys.some((key) => key.get(name) !== own)) ?? [];
  return text ?? "";
}

function edge(from: Placed, to: Rect, heat: number, lit: boolean): SVGElement {
  const [x1, y1, x2, y2] = [middle(from), from.bottom, middle(to), to.y];
  const bend = (y1 + y2) / 2;
  return svg("path.jv-trie-edge", {
    class: lit ? "jv-lit" : "",
    d: `M${x1} ${from.y + from.height}V${y1}C${x1} ${bend} ${x2} ${bend} ${x2} ${y2}`,
    style: `--heat: ${Math.round(heat * 100)}%; stroke-width: ${1.5 + 5 * heat}px`,
  });
}

export class Tree {
  readonly element = h("div.jv-trie-canvas", { tabindex: 0, "aria-label": "Trie" });
  private world = h("div");
  private edges = svg("svg.jv-trie-edges");
  private camera = new Camera(this.element, this.world);
  private elements = new Map<string, HTMLElement>();
  private placed = new Map<number, Placed>();
  private bounds: Rect = { x: 0, y: 0, width: 1, height: 1 };
  private resizes = new ResizeObserver(() => this.camera.moved || this.fit());

  constructor(private onChoose: (choice: Choice | null) => void) {
    const controls = h(
      "div.jv-trie-controls",
      iconButton("plus", "Zoom in", () => this.camera.zoomBy(1.25)),
      iconButton("minus", "Zoom out", () => this.camera.zoomBy(0.8)),
      iconButton("fit", "Fit", () => this.camera.fit(this.bounds, undefined, true)),
    );
    this.world.append(this.edges);
    this.element.append(this.world, controls);
    this.element.onclick = (event) => event.target === this.element && onChoose(null);
    this.resizes.observe(this.element);
  }

  draw(data: TrieData, { choice, path }: Emphasis): void {
    ({ placed: this.placed, bounds: this.bounds } = layOut(data));
    const lit = new Set<number>();
    for (let id = path?.run ?? null; id !== null; id = this.placed.get(id)?.run.parent ?? null) {
      lit.add(id);
    }
    const most = Math.log1p(Math.max(1, ...data.runs.map(hitsOf)));
    const stale = new Map(this.elements);
    const put = (key: string, rect: Rect, classes: string, pick: Choice, flags: object) => {
      const element = this.elements.get(key) ?? this.create(key, classes, pick);
      stale.delete(key);
      const [left, top, width, height] = [rect.x, rect.y, rect.width, rect.height];
      for (const [side, size] of Object.entries({ left, top, width, height })) {
        element.style.setProperty(side, `${size}px`);
      }
      for (const [name, on] of Object.entries(flags)) element.classList.toggle(`jv-${name}`, on);
      return element;
    };
    const { cursor } = data;
    const edges = [];
    const captions = [];
    for (const box of this.placed.values()) {
      const { run } = box;
      const chosen = (kind: string) => choice?.kind === kind && choice.run === run.id;
      const atCursor = cursor.run === run.id;
      const flags = {
        lit: lit.has(run.id),
        chosen: chosen("run"),
        cursor: atCursor && !cursor.hidden,
      };
      const classes = run.id ? "jv-trie-run" : "jv-trie-pill jv-trie-root";
      const element = put(`run ${run.id}`, box, classes, { kind: "run", run: run.id }, flags);
      element.style.setProperty("--done", `${(100 * cursor.done) / run.count}%`);
      fill(element, face(run));
      const parent = this.placed.get(run.parent ?? -1);
      if (parent) {
        edges.push(edge(parent, box, Math.log1p(hitsOf(run)) / most, flags.lit));
        const text = shorten(distinction(data, run, parent.run), LONGEST_CAPTION);
        if (text) captions.push(svg("text.jv-trie-caption", { x: box.x + 4, y: box.y - 4 }, text));
      }
      const fork: Choice = { kind: "fork", run: run.id };
      if (isFork(run)) {
        const rect = { x: middle(box) - 52, y: box.bottom - PILL, width: 104, height: PILL };
        const pill = put(`fork ${run.id}`, rect, "jv-trie-pill jv-trie-fork", fork, {
          chosen: chosen("fork"),
        });
        fill(pill, `fork: ${plural(run.branches + Number(run.ends), "way")}`);
      }
      if (box.stub) {
        const more: Choice = { kind: "more", run: run.id };
        const isLit = !!path?.hidden && path.run === run.id;
        const stub = put(`stub ${run.id}`, box.stub, "jv-trie-pill jv-trie-stub", more, {
          lit: isLit,
          cursor: atCursor && cursor.hidden,
        });
        fill(stub, `${(run.branches - childrenOf(data, run).length).toLocaleString("en")} more`);
        stub.title = "Show more branches";
        edges.push(edge(box, box.stub, 0, isLit));
      }
    }
    for (const [key, element] of stale) {
      element.remove();
      this.elements.delete(key);
    }
    fill(this.edges, edges, captions);
    if (!this.camera.moved) this.fit();
  }

  reveal(run: number): void {
    const box = this.placed.get(run);
    if (!box || this.camera.shows(box)) return;
    this.camera.moved = true;
    this.camera.reveal(box);
  }

  dispose(): void {
    this.resizes.disconnect();
  }

  private fit(): void {
    this.camera.fit(this.bounds, READABLE_SCALE);
  }

  private create(key: string, classes: string, pick: Choice): HTMLElement {
    const onclick = () => this.onChoose(pick);
    const element = h("button", { class: classes, "data-run": pick.run, onclick });
    this.elements.set(key, element);
    this.world.append(element);
    return element;
  }
}
