/** The traced graph and the lowered graph. */
import { h } from "../base/dom";
import type { Item } from "../graph/item";
import { GraphPane, type GraphUpdate } from "../graph/pane";
import { onBrowse } from "./browsing";
import type { Context } from "./context";
import { Focus, type Handle, type Kernel, kernelsOf, timeOf } from "./lowering";
import { isTimed, mainKernels } from "./measures";

abstract class GraphColumn {
  readonly pane = new GraphPane({
    onSelect: (nodes) => this.onSelect(nodes),
    onDraw: () => this.mark(),
  });

  readonly element: HTMLElement;
  protected heading = h("b");
  private picked: Focus | null = null;
  /** Until the user takes over, the selection stays in the middle as the pane is resized. */
  private isPinned = false;
  private resizes = new ResizeObserver(() => this.centre());
  private marks = new Map<string, Set<number>>();

  constructor(
    title: string,
    protected context: Context,
  ) {
    this.heading.textContent = title;
    const head = h("div.jv-column-head", this.heading, this.pane.breadcrumbs.element);
    this.resizes.observe(this.pane.element);
    this.element = h("section.jv-column", { "aria-label": title }, head, this.pane.element);
    onBrowse(this.element, () => (this.isPinned = false));
  }

  protected abstract focusOn(nodes: number[]): Focus;
  protected abstract nodesOf(focus: Focus): number[];
  /** What gives these nodes their errors, and what their times and precisions. */
  protected abstract contentsOf(nodes: number[]): [(Handle | Kernel)[], Kernel[]];
  /** Nodes by the class that their boxes get. */
  protected abstract marked(): Record<string, number[]>;

  /** The folds and the camera carry over to another lowering, but not to another method. */
  load(graph: GraphUpdate, isShown: boolean, isAnotherMethod: boolean): void {
    this.pane.paint(null);
    this.marks.clear();
    this.pane.update(graph, true);
    this.pane.flush();
    if (isAnotherMethod) this.pane.showOverview();
    this.element.hidden = !isShown || !this.pane.graph.size;
  }

  showFocus(): void {
    const { focus } = this.context;
    if (focus === this.picked) return;
    this.pane.select(this.nodesOf(focus));
    this.isPinned = true;
    this.centre();
  }

  dispose(): void {
    this.resizes.disconnect();
    this.pane.dispose();
  }

  draw(): void {
    const { pane } = this;
    const { scale } = this.context;
    const marked = Object.entries(this.marked());
    this.marks = new Map(marked.map(([name, nodes]) => [name, new Set(nodes)]));
    const contents = (item: Item) =>
      this.contentsOf(item.kind === "node" ? [item.node] : pane.outline.nodesOf(item));
    // Times are relative to the slowest box on screen, so an open scope shows its own hot spots.
    let slowest: { scene: object; time: number } | undefined;
    const painter = (_: number[], item: Item) => {
      if (scale.measure === "time" && slowest?.scene !== pane.scene) {
        const times = pane.scene.boxes.map((box) => timeOf(contents(box.item)[1]) ?? 0);
        slowest = { scene: pane.scene, time: Math.max(...times) };
      }
      return scale.paint(...contents(item), slowest?.time);
    };
    pane.paint(scale.measure === "kind" ? null : painter);
  }

  /** The panes are small, so a selection at the edge of one would show no neighbours. */
  private centre(): void {
    const { camera, scene, outline, selection, current, element } = this.pane;
    if (!this.isPinned || !element.clientWidth) return;
    const items = current ? [current] : selection.flatMap((node) => outline.itemOf(node) ?? []);
    const shapes = items.flatMap(({ key }) => scene.shapes.get(key) ?? []);
    if (!shapes.length || camera.shows(scene)) return;
    const { visible } = camera;
    const [first, last] = [shapes[0], shapes[shapes.length - 1]];
    const span = Math.max(last.y + last.height - first.y, first.height);
    const height = Math.min(span, visible.height * 0.8);
    camera.centreOn(first.x + first.width / 2, first.y + height / 2, camera.scale, true);
  }

  private onSelect(nodes: number[]): void {
    this.picked = this.focusOn(nodes);
    this.context.pick(this.picked);
  }

  private mark(): void {
    // Most steps within a decomposed op have no known shape.
    for (const shape of this.pane.element.querySelectorAll(".jv-shape")) {
      if (shape.textContent === "?") shape.remove();
    }
    for (const box of this.pane.element.querySelectorAll<HTMLElement>(".jv-box[data-node]")) {
      for (const [name, nodes] of this.marks) {
        box.classList.toggle(name, nodes.has(Number(box.dataset.node)));
      }
    }
  }

  protected get stops(): Handle[] {
    const { state, lowering } = this.context;
    return lowering.find(state.debugger?.breakpoints.flatMap(({ handles }) => handles) ?? []);
  }
}

export class TracedColumn extends GraphColumn {
  constructor(context: Context) {
    super("Traced graph", context);
  }

  protected focusOn(nodes: number[]): Focus {
    return new Focus(this.context.lowering.atNodes(nodes));
  }

  protected nodesOf({ handles }: Focus): number[] {
    return this.context.lowering.nodesOf(handles);
  }

  protected contentsOf(nodes: number[]): [Handle[], Kernel[]] {
    const handles = this.context.lowering.atNodes(nodes);
    return [handles, (isTimed(this.context.scale.measure) ? kernelsOf : mainKernels)(handles)];
  }

  protected marked(): Record<string, number[]> {
    const { lowering, focus, next } = this.context;

    return {
      "jv-fused": lowering.nodesOf([...focus.fused]),
      "jv-eager": lowering.nodesOf(
        [...lowering.handles.values()].filter(({ fate }) => fate === "eager"),
      ),
      "jv-next": lowering.nodesOf(next?.handles ?? []),
      "jv-stop": lowering.nodesOf(this.stops),
    };
  }
}

const positionsOf = (kernels: Kernel[]) => kernels.map(({ position }) => position);

export class LoweredColumn extends GraphColumn {
  constructor(context: Context) {
    super("Lowered graph", context);
  }

  override draw(): void {
    this.heading.textContent = this.context.lowering.compiled ? "Kernels" : "Lowered graph";
    super.draw();
  }

  protected focusOn(nodes: number[]): Focus {
    return Focus.onKernels(this.contentsOf(nodes)[1]);
  }

  protected nodesOf({ kernels }: Focus): number[] {
    return positionsOf(kernels);
  }

  protected contentsOf(nodes: number[]): [Kernel[], Kernel[]] {
    const kernels = nodes.flatMap((node) => this.context.lowering.kernels[node] ?? []);
    return [kernels, kernels];
  }

  protected marked(): Record<string, number[]> {
    const { next } = this.context;
    return {
      "jv-next": next ? [next.position] : [],
      "jv-stop": positionsOf(kernelsOf(this.stops)),
    };
  }
}
