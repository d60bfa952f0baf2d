/** A scene as elements. Boxes keep theirs across updates, so a click lands while a graph grows. */
import { fill, h, icon, svg } from "../base/dom";
import { pathOf } from "../layout";
import { typeText } from "./data";
import { type Emphasis, FED, FEEDS, ON_PATH, type Painter, SELECTED } from "./emphasis";
import type { Face } from "./faces";
import { isIdle } from "./flows";
import type { Item } from "./item";
import type { Outline } from "./outline";
import type { Scene, Shape } from "./scene";
import type { Edge } from "./wiring";

interface Drawn {
  element: HTMLElement;
  note: HTMLElement;
  shape: Shape;
  look: string;
}

function header(face: Face, item: Item, open: boolean): HTMLElement {
  const label = `${open ? "Fold" : "Open"} ${face.variable || face.title}`;
  const toggle = { title: label, "aria-label": label, tabindex: -1 };
  return h(
    "div.jv-head",
    item.isGroup && h("button.jv-toggle", toggle, icon(open ? "down" : "right")),
    face.variable && h("span.jv-variable", `${face.variable} =`),
    h("span.jv-name", { class: face.isCode ? "jv-code" : "" }, face.title),
    face.aside && h("span.jv-aside", face.aside),
    face.badges.map(({ text, tone }) => h("span.jv-badge", { class: tone }, text)),
  );
}

function body({ detail, rows, shares }: Face): HTMLElement[] {
  const lines = rows.map(({ name, shape, baked }) =>
    h(
      "div.jv-weight",
      { class: baked ? "jv-baked" : "", title: baked && "A constant, baked in as it was traced" },
      h("span.jv-clip", name),
      h("span", shape),
    ),
  );
  if (detail) lines.unshift(h("div.jv-detail.jv-clip", detail));
  const share = ([category, ops]: Face["shares"][number]) =>
    h("span", { "data-category": category, style: `flex: ${ops}` });
  return shares.length ? [...lines, h("div.jv-shares", shares.map(share))] : lines;
}

export class Drawing {
  private frameLayer = h("div");
  private wireLayer = svg("svg.jv-wires");
  private boxLayer = h("div");
  readonly element = h("div.jv-world", this.frameLayer, this.wireLayer, this.boxLayer);
  private drawn = new Map<string, Drawn>();
  private byElement = new WeakMap<Element, Drawn>();
  private wires: [Edge, SVGElement][] = [];
  private wireGroups = [svg("g"), svg("g")];

  /** The item that an event happened on. */
  itemAt(target: EventTarget | null): Item | undefined {
    const element = (target as Element).closest(".jv-box, .jv-frame");
    return element ? this.byElement.get(element)?.shape.item : undefined;
  }

  draw(scene: Scene, outline: Outline): void {
    const stale = this.drawn;
    this.drawn = new Map();
    for (const shape of [...scene.frames, ...scene.boxes]) {
      const key = `${shape.inside ? "frame" : "box"} ${shape.item.key}`;
      const drawn = stale.get(key) ?? this.create(shape);
      stale.delete(key);
      this.drawn.set(key, drawn);
      this.refresh(drawn, shape, outline);
    }
    for (const { element } of stale.values()) element.remove();

    this.wires = scene.edges.map((edge) => {
      const types = [...edge.types].slice(0, 8).map((type) => typeText(outline.graph.types[type]));
      const hint = types.join("\n") || "Reads memory that the other wrote";
      return [
        edge,
        svg("path", { d: pathOf(edge.points), "data-kind": edge.kind }, svg("title", hint)),
      ];
    });
    const labels = scene.labels.map(({ x, y, text, centred }) =>
      svg("text.jv-shape", { x, y, "text-anchor": centred && "middle" }, text),
    );
    const returns = scene.returns.map((points) => svg("path.jv-return", { d: pathOf(points) }));
    fill(this.wireLayer, this.wireGroups, returns, labels);
  }

  /** Slides each frame's title along its top, so that it shows from `left` on. */
  keepTitlesFrom(left: number): void {
    for (const element of this.frameLayer.children as HTMLCollectionOf<HTMLElement>) {
      const { x = 0, width = 0 } = this.byElement.get(element)?.shape ?? {};
      element.style.setProperty("--jv-off-screen", `${Math.max(Math.min(left - x, width), 0)}px`);
      element.style.setProperty("--jv-frame-width", `${width}px`);
    }
  }

  decorate(outline: Outline, emphasis: Emphasis, current: Item | null, painter: Painter | null) {
    const birth = outline.position[emphasis.path[0]];
    this.element.classList.toggle("jv-has-selection", emphasis.hasSelection);
    this.element.classList.toggle("jv-painted", !!painter);
    for (const { element, note, shape } of this.drawn.values()) {
      const { item } = shape;
      element.classList.toggle("jv-current", item === current);
      if (shape.inside) continue;
      const { flags, matches } = emphasis.of(item);
      const insideCurrent = current && current.start <= item.start && item.end <= current.end;
      element.classList.toggle("jv-selected", !!(flags & SELECTED) && !insideCurrent);
      element.classList.toggle("jv-related", !!(flags & (SELECTED | FEEDS | FED)));
      element.classList.toggle("jv-feeds", (flags & (SELECTED | FEEDS)) === FEEDS);
      element.classList.toggle("jv-fed", (flags & (SELECTED | FED)) === FED);
      element.classList.toggle("jv-on-path", !!(flags & ON_PATH));
      element.classList.toggle("jv-matched", matches > 0);
      element.classList.toggle("jv-newest", item.end === outline.order.length);

      const isPainted = item.kind !== "result" || painter?.paintsResults;
      const paint = isPainted ? painter?.(outline.nodesOf(item), item) : null;
      const patch = emphasis.patchIn(item);
      element.classList.toggle("jv-patched", !!patch);
      const isBirth = item.start <= birth && birth < item.end;
      element.classList.toggle("jv-birth", isBirth);
      element.classList.toggle("jv-coloured", !!paint?.colour);
      element.style.setProperty("--jv-heat", String(paint?.heat ?? 0));
      element.style.setProperty("--jv-paint", paint?.colour ?? null);
      const found = matches > 0 && item.isGroup && `${matches.toLocaleString("en")} found`;
      const words = [patch, paint?.note].filter(Boolean).join(" · ");
      note.textContent = found || (isBirth ? "starts here" : words);
    }
    // Lit wires go on top, since wires share their trunks.
    const [plain, lit]: SVGElement[][] = [[], []];
    for (const [edge, element] of this.wires) {
      const name = emphasis.edgeClass(edge);
      element.setAttribute("class", `jv-wire ${name}`);
      (name ? lit : plain).push(element);
    }
    fill(this.wireGroups[0], plain);
    fill(this.wireGroups[1], lit);
  }

  private create(shape: Shape): Drawn {
    const element = h(shape.inside ? "div.jv-frame" : "div.jv-box");
    const drawn = { element, note: h("span.jv-note"), shape, look: "" };
    (shape.inside ? this.frameLayer : this.boxLayer).append(element);
    this.byElement.set(element, drawn);
    return drawn;
  }

  private refresh(drawn: Drawn, shape: Shape, { graph, order }: Outline): void {
    const { element } = drawn;
    const { item, face, x, y, width, height } = shape;
    drawn.shape = shape;
    Object.assign(element.style, { left: `${x}px`, top: `${y}px` });
    Object.assign(element.style, { width: `${width}px`, height: `${height}px` });
    if (shape.inside) {
      element.style.zIndex = String(shape.depth);
      element.classList.toggle("jv-shaded", shape.depth % 2 === 1);
    }
    element.classList.toggle("jv-idle", isIdle(graph, item, order[item.start]));
    const look = JSON.stringify(face);
    if (look === drawn.look) return;
    drawn.look = look;
    element.dataset.form = face.form;
    element.dataset.category = face.category ?? "";
    if (item.kind === "node") element.dataset.node = String(graph.ids.of([item.node])[0]);
    if (item.scope >= 0) element.dataset.scope = graph.describeScope(item.scope).path;
    const head = header(face, item, !!shape.inside);
    head.title = [face.variable && `${face.variable} =`, face.title, face.aside]
      .filter(Boolean)
      .join("  ");
    // The toggle stays, or a growing group would lose the click that began on it.
    const toggle = element.querySelector(".jv-toggle");
    const oldHead = toggle?.parentElement;
    if (toggle && oldHead) {
      while (toggle.nextSibling) toggle.nextSibling.remove();
      while (oldHead.nextSibling) oldHead.nextSibling.remove();
      for (const name of ["title", "aria-label"]) {
        toggle.setAttribute(name, head.children[0].getAttribute(name) ?? "");
      }
      oldHead.title = head.title;
      oldHead.append(...[...head.children].slice(1));
      element.append(...body(face), drawn.note);
    } else {
      fill(element, head, body(face), drawn.note);
    }
  }
}
