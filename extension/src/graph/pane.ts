/** The interactive graph. It knows no host, so any view can embed it. */
import { Camera } from "../base/camera";
import { addStyle, h } from "../base/dom";
import { Breadcrumbs, zoomControls } from "./controls";
import { Graph, type GraphUpdate } from "./data";
import { Drawing } from "./drawing";
import { Emphasis, type Painter, type Patches } from "./emphasis";
import { Folds } from "./folds";
import css from "./graph.css";
import type { Item } from "./item";
import { handleKey } from "./keys";
import { Minimap } from "./minimap";
import { AS_RUN, type Look, Outline } from "./outline";
import { buildScene, type Scene, type Shape } from "./scene";

export type { GraphUpdate, Painter };

/** Below this scale, text is too small to read. */
const LEGIBLE = 0.85;
/** It is worth going down to this scale to see everything at once. */
const SMALLEST_WHOLE = 0.65;
const MOST_EXPOSED = 8;
/**
 * After redrawing a growing graph, the page gets this many times as long to itself. Layout and
 * painting, which are not timed, take longer again than the redrawing.
 */
const REST_FACTOR = 50;
const LONGEST_REST_MS = 2000;

const isScope = (item: Item) => item.kind === "scope";

export interface PaneOptions {
  /** By default every op has a box under its own name. */
  look?: Look;
  /** The user selected these nodes. */
  onSelect?(ids: number[]): void;
  /** The user opened or folded a group. */
  onToggle?(item: Item): void;
  /** The graph, its folds or its selection was drawn anew. */
  onDraw?(): void;
}

export class GraphPane {
  graph = new Graph();
  outline = new Outline(this.graph);
  private folds = new Folds();
  scene: Scene = buildScene(this.outline, () => true);
  selection: number[] = [];
  /** The one item that the selection amounts to, if there is one. */
  current: Item | null = null;
  stage: number | null = null;
  look: Look;

  private drawing = new Drawing();
  private viewport = h(
    "div.jv-viewport",
    { tabindex: 0, "aria-label": "Graph" },
    this.drawing.element,
  );
  readonly camera = new Camera(this.viewport, this.drawing.element, () => this.onMove());
  /** Where the breadcrumbs are; a view may move them to its toolbar. */
  readonly breadcrumbs = new Breadcrumbs(this);
  private minimap = new Minimap(this.camera);
  readonly element = h(
    "div.jv-graph",
    this.viewport,
    this.breadcrumbs.element,
    this.minimap.element,
  );

  private running = false;
  private painter: Painter | null = null;
  private matches: number[] = [];
  private path: number[] = [];
  private patches: Patches = new Map();
  private timer = 0;
  private restUntil = 0;
  /** Where the camera went to show the selection. While it stays, a resize aims it again. */
  private aimedAt: string | null = null;
  private resizes = new ResizeObserver(() => this.onResize());

  constructor(private options: PaneOptions = {}) {
    addStyle(css);
    this.look = options.look ?? AS_RUN;
    this.element.append(zoomControls(this));
    this.resizes.observe(this.viewport);
    this.viewport.onclick = (event) => this.onClick(event);
    this.viewport.ondblclick = (event) => {
      const item = this.drawing.itemAt(event.target);
      const onToggle = (event.target as Element).closest(".jv-toggle");
      if (item?.isGroup && !onToggle) this.toggle(item, event.shiftKey);
    };
    this.viewport.onkeydown = (event) => {
      if (!handleKey(this, event)) return;
      event.preventDefault();
      event.stopPropagation();
    };
  }

  /** Takes a snapshot if `fresh`, else more rows. Drawing follows in a moment. */
  update(update: GraphUpdate, fresh: boolean, running = false): void {
    if (fresh) this.graph = new Graph();
    this.graph.append(update);
    this.running = running;
    this.element.classList.toggle("jv-running", running);
    this.timer ||= window.setTimeout(() => this.flush(), this.restUntil - performance.now());
  }

  /** Draws at once what `update` was given. */
  flush(): void {
    if (!this.timer) return;
    clearTimeout(this.timer);
    this.timer = 0;
    const started = performance.now();
    this.rebuild();
    const rest = this.running ? (performance.now() - started) * REST_FACTOR : 0;
    this.restUntil = performance.now() + Math.min(rest, LONGEST_REST_MS);
  }

  /** Shows a selection that was made elsewhere. */
  select(ids: number[], reveal = true): void {
    this.flush();
    this.selection = ids.filter((id) => id >= 0 && id < this.graph.size);
    if (this.stage !== null && this.selection.length) {
      if (this.selection.every((node) => this.outline.position[node] < 0)) {
        this.setStage(1 - this.stage);
      }
    }
    if (this.selection.length && this.selection.every((node) => this.outline.hides(node))) {
      this.setLook({ ...this.look, plumbing: true });
    }
    this.current = this.itemFor(this.selection);
    if (reveal && this.selection.length) this.reveal();
    else this.decorate();
  }

  /** The selection as a host knows it. */
  get selectedIds(): number[] {
    return this.graph.ids.of(this.selection);
  }

  /** Selects nodes on the user's behalf. */
  pick(ids: number[]): void {
    this.select(ids);
    this.options.onSelect?.(this.selection);
  }

  /** Selects an item on the user's behalf. */
  choose(item: Item | null, reveal = true): void {
    this.current = item;
    this.selection = !item ? [] : item.kind === "node" ? [item.node] : this.outline.nodesOf(item);
    this.aimedAt = null;
    if (item) this.camera.moved = true;
    if (item && reveal) this.reveal();
    else this.decorate();
    this.options.onSelect?.(this.selection);
  }

  /** Brings the box around a node to the middle. */
  centreOn(node: number): void {
    const shape = this.shapeAround(node);
    if (!shape || this.camera.shows(this.scene)) return;
    this.camera.centreWithin(shape, this.scene, this.camera.scale, false);
  }

  /** Shows a node at the height and scale at which another pane shows its counterpart. */
  alignWith(other: GraphPane, counterpart: number, node: number): void {
    const item = this.outline.itemOf(node);
    const model = other.shapeAround(counterpart);
    if (!item || !model) return;
    this.camera.moved = true;
    if (!this.selection.length) {
      // What is folded into one box there stays one here.
      const folded = model.item.isGroup && item.lineage().slice(1).findLast(isScope);
      this.folds.expose(this.outline, folded || item);
      this.redraw();
    }
    const shape = this.shapeAround(node);
    if (!shape) return;
    const { scale, visible } = other.camera;
    this.camera.centreWithin(shape, this.scene, scale, false);
    this.camera.moveTo(this.camera.x, (model.y - visible.y - shape.y) * scale, scale);
  }

  isOpen(item: Item): boolean {
    return this.folds.isOpen(item);
  }

  /** Opens or folds a group on the user's behalf. */
  toggle(item: Item, allInside = false): void {
    this.setOpen(item, allInside || !this.isOpen(item), allInside);
    this.options.onToggle?.(item);
  }

  setOpen(item: Item, open: boolean, allInside = false): void {
    if (allInside) this.folds.openAll(this.outline, item);
    else this.folds.set(this.outline, item, open);
    this.camera.moved = true;
    this.redraw(this.scene.shapes.get(item.key));
    const shape = this.scene.shapes.get(item.key);
    if (!shape) return;
    if (this.fitsWhole()) this.camera.fit(this.scene, undefined, true);
    else if (
      open &&
      (this.camera.scale < LEGIBLE || this.camera.scaleFor(shape) < this.camera.scale)
    ) {
      this.camera.fit(shape, LEGIBLE, true);
    } else {
      const { x, width } = this.scene;
      this.camera.reveal(width < this.camera.visible.width ? { ...shape, x, width } : shape);
    }
  }

  fit(item = this.outline.root): void {
    this.camera.moved = true;
    this.camera.fit(this.scene.shapes.get(item.key) ?? this.scene, undefined, true);
  }

  showOverview(): void {
    this.folds.reset();
    this.folds.settle(this.outline, false, null);
    this.camera.moved = false;
    this.redraw();
  }

  /** 0 shows only the forward pass, 1 only the backward, and null both. */
  setStage(stage: number | null): void {
    this.stage = stage;
    this.camera.moved = false;
    this.rebuild();
  }

  setLook(look: Look): void {
    this.look = look;
    this.rebuild();
  }

  paint(painter: Painter | null, patches: Patches = new Map()): void {
    this.painter = painter;
    this.patches = patches;
    this.decorate();
  }

  /** Marks the nodes that a search found. */
  markMatches(ids: number[]): void {
    this.matches = ids;
    this.decorate();
  }

  /** Draws a chain of nodes as an alarm, and flags its first. */
  markPath(ids: number[]): void {
    this.path = ids;
    this.decorate();
  }

  focus(): void {
    this.viewport.focus({ preventScroll: true });
  }

  dispose(): void {
    clearTimeout(this.timer);
    this.resizes.disconnect();
  }

  /** The selected shape or else the box that holds a node. */
  private shapeAround(node: number): Shape | undefined {
    const drawn = this.outline
      .itemOf(node)
      ?.lineage()
      .filter(({ key }) => this.scene.shapes.has(key));
    const item = drawn?.find((outer) => outer === this.current) ?? drawn?.at(-1);
    return item && this.scene.shapes.get(item.key);
  }

  private itemFor(ids: number[]): Item | null {
    const { outline } = this;
    const positions = ids.map((node) => outline.position[node]).filter((at) => at >= 0);
    if (!positions.length) return null;
    const first = positions.reduce((a, b) => Math.min(a, b));
    const item = outline.itemAt(
      first,
      positions.reduce((a, b) => Math.max(a, b)),
    );
    const chosen = new Set(positions);
    if (!item.parent) return null;
    for (let at = item.start; at < item.end; at++) {
      if (!chosen.has(at) && !outline.hidden[outline.order[at]]) return null;
    }
    return item;
  }

  private rebuild(): void {
    const { current, outline: before } = this;
    const anchor = this.camera.moved ? this.nearestBox() : undefined;
    this.outline = new Outline(this.graph, this.stage, this.running, this.look);
    this.selection = this.selection.filter((node) => node < this.graph.size);
    const wasShown = !!current && this.scene.shapes.has(current.key);
    const same = current && this.outline.find(current.key, before.order[current.start]);
    this.current = same ?? this.itemFor(this.selection);
    this.folds.settle(this.outline, this.camera.moved, wasShown ? this.current : null);
    this.redraw(anchor);
  }

  private nearestBox(): Shape | undefined {
    const { x, y, width, height } = this.camera.visible;
    const away = (box: Shape) => Math.hypot(box.x - x - width / 2, box.y - y - height / 2);
    const selected = this.current && this.scene.shapes.get(this.current.key);
    if (selected && this.camera.shows(selected)) return selected;
    return [...this.scene.boxes].sort((a, b) => away(a) - away(b))[0];
  }

  /** Lays the graph out anew. `anchor` stays where it is on the screen. */
  private redraw(anchor?: Shape): void {
    const { camera } = this;
    this.scene = buildScene(this.outline, (item) => this.isOpen(item));
    this.drawing.draw(this.scene, this.outline);
    this.drawing.keepTitlesFrom(-camera.x / camera.scale);
    const now = anchor && this.scene.shapes.get(anchor.item.key);
    if (!camera.moved) this.frame();
    else if (now) {
      const dx = anchor.x + anchor.width / 2 - now.x - now.width / 2;
      camera.moveTo(camera.x + dx * camera.scale, camera.y + (anchor.y - now.y) * camera.scale);
    }
    this.decorate();
  }

  private fitsWhole(): boolean {
    return this.camera.scaleFor(this.scene) >= SMALLEST_WHOLE;
  }

  /** The view before the user takes over: all of it, its top, or the end where it grows. */
  private frame(): void {
    const { scene, camera } = this;
    if (!scene.boxes.length) return;
    camera.fit(scene, this.fitsWhole() ? undefined : LEGIBLE);
    const edge = this.running ? scene.boxes[scene.boxes.length - 1] : scene.boxes[0];
    if (!camera.shows(edge)) camera.reveal(edge, false);
  }

  /** The items that are opened up to, to show the selection. */
  private selectedItems(): Item[] {
    const { outline, current } = this;
    if (current) return [current];
    const shown = this.selection.filter(
      (node) => outline.position[node] >= 0 && !outline.hides(node),
    );
    const few = shown.length <= MOST_EXPOSED ? shown : shown.slice(0, 1);
    return few.flatMap((node) => outline.itemOf(node) ?? []);
  }

  private reveal(): void {
    const { outline, camera } = this;
    const items = this.selectedItems();
    const isRedrawn = items.some((item) => !this.scene.shapes.has(item.key));
    const isFirst = !camera.moved;
    for (const item of items) this.folds.expose(outline, item);
    camera.moved = true;
    if (isRedrawn) this.redraw();
    else this.decorate();
    const shape = items[0] && this.scene.shapes.get(items[0].key);
    if (!shape) return;
    const { x, y, width, height } = camera.visible;
    const isFar = Math.abs(shape.y - y - height / 2) > height || Math.abs(shape.x - x) > 2 * width;
    const isInSight = camera.shows(shape) && camera.scale >= SMALLEST_WHOLE;
    if (isRedrawn || isFar || (isFirst && !isInSight)) this.aim(shape, !isRedrawn && !isFirst);
    else if (!isFirst) camera.reveal(shape);
    if (isFirst || isRedrawn || isFar) this.aimedAt = camera.position;
  }

  private aim(shape: Shape, smoothly: boolean): void {
    const { camera, scene } = this;
    if (this.fitsWhole()) camera.fit(scene);
    else if (shape.inside) camera.fit(shape, LEGIBLE, smoothly);
    else camera.centreWithin(shape, scene, Math.max(camera.scale, LEGIBLE), smoothly);
  }

  private decorate(): void {
    const { outline, selection, matches, path, patches } = this;
    const emphasis = new Emphasis(outline, selection, matches, path, patches);
    this.drawing.decorate(this.outline, emphasis, this.current, this.painter);
    this.minimap.draw(this.scene, this.current);
    this.breadcrumbs.draw();
    this.options.onDraw?.();
  }

  private onClick(event: MouseEvent): void {
    const item = this.drawing.itemAt(event.target) ?? null;
    const target = event.target as Element;
    this.focus();
    if (item && target.closest(".jv-toggle")) {
      if (event.detail < 2) this.toggle(item, event.shiftKey);
    } else if (event.detail < 2) {
      this.choose(target.closest(".jv-box, .jv-head") ? item : null, false);
    }
  }

  private onMove(): void {
    this.drawing.keepTitlesFrom(-this.camera.x / this.camera.scale);
    this.minimap.follow();
    this.breadcrumbs.draw();
  }

  private onResize(): void {
    if (!this.viewport.clientWidth) return;
    // A view gets its size late, and loses some to the notice of the very fault that it shows.
    const [item] = this.aimedAt === this.camera.position ? this.selectedItems() : [];
    const shape = item && this.scene.shapes.get(item.key);
    if (shape) {
      this.aim(shape, false);
      this.aimedAt = this.camera.position;
    } else if (!this.camera.moved) this.frame();
    this.onMove();
  }
}
