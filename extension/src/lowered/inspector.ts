/** The selection in full, with what can be done to it. */
import { type Child, fill, h } from "../base/dom";
import { formatTime, plural } from "../base/format";
import { shapeText } from "../graph/data";
import { facts } from "../trace/parts";
import { compiledFacts } from "./compiled";
import type { Context } from "./context";
import { commonScope, Focus, type Handle, type Kernel, timeOf, unique, worstOf } from "./lowering";
import { formatError, isTimed, mainKernels, precisionCounts } from "./measures";
import { precisionLabel } from "./table";
import { valuesOf } from "./values";

const MOST_LINKS = 6;
const MOST_RANKED = 9;
const FATES = {
  folded: "Folded: worked out once, when it was lowered",
  removed: "Removed: no kernel is needed for it",
  input: "An input of the call",
  eager: "None: it runs in eager PyTorch",
  unmatched: "Not found in the compiled run, which may take another path here",
  recomputed: "Computed again in the backward pass",
};

export class Inspector {
  private head = h("div.jv-column-head");
  private body = h("div.jv-inspected");
  readonly element = h("section.jv-inspector", { "aria-label": "Selection" }, this.head, this.body);
  private values: { key: unknown[]; element: HTMLElement } | null = null;

  constructor(private context: Context) {}

  draw(): void {
    const { focus } = this.context;
    const { handles, kernels, leading } = focus;
    if (!leading) return this.drawRanking();
    const isKernel = kernels.length === 1 && handles.length > 1 && !focus.fused.size;
    const many = isKernel ? kernels[0].name : plural(handles.length, "handle");
    fill(
      this.head,
      h(
        "div.jv-chosen-name",
        h("b.jv-clip", { title: leading.op }, handles.length > 1 ? many : leading.name),
        handles.length === 1 && h("span.jv-muted", `handle ${leading.id}`),
      ),
      this.keepButton(),
    );
    const { scrollTop } = this.body;
    fill(this.body, this.valueSection(leading), this.facts(leading, isKernel));
    this.body.scrollTop = scrollTop;
  }

  private facts(leading: Handle, isKernel: boolean): HTMLElement {
    const { focus, lowering } = this.context;
    const { handles, kernels } = focus;
    const running = handles.filter((handle) => handle.kernels.length);
    const [accuracy, time] = [worstOf(handles), timeOf(kernels)];
    const scope = commonScope(running.length ? running : handles);
    const isOne = handles.length === 1;
    const type = isOne && leading.node >= 0 && lowering.graph.typeOf(leading.node);
    const precisions = precisionCounts(mainKernels(handles));
    const share = time !== undefined && Math.round((1000 * time) / (lowering.totalTime || 1)) / 10;
    return facts([
      scope && ["Scope", scope.split(/(?<=\.)/).map((step) => [step, h("wbr")])],
      !!type && !!type.shape && ["Shape", shapeText(type)],
      isOne &&
        leading.fate !== "kernel" && [kernels.length ? "Fate" : "Kernel", FATES[leading.fate]],
      !isKernel &&
        kernels.length && [kernels.length > 1 ? "Kernels" : "Kernel", this.kernelLinks(kernels)],
      isKernel && [kernels[0].isHelper ? "Converts for" : "Fused from", this.handleLinks(handles)],
      focus.fused.size && ["Fused with", this.handleLinks([...focus.fused])],
      precisions.length && [
        "Precision",
        h(
          "span.jv-legend",
          precisions.map(([name, count]) =>
            precisionLabel(name, precisions.length > 1 ? `${count} ${name}` : name),
          ),
        ),
      ],
      accuracy && ["Own error", formatError(accuracy.own)],
      accuracy &&
        !handles.some(({ remark }) => remark?.isRandom) && [
          "Error",
          accuracy.nonfinite ? h("span.jv-alarm", "NaN or infinity") : formatError(accuracy.error),
        ],
      time !== undefined && ["Time", [formatTime(time), h("span.jv-muted", ` · ${share}%`)]],
      ...compiledFacts(lowering, focus),
    ]);
  }

  private links<Member>(members: Member[], link: (member: Member) => [string, Focus]): Child {
    const links = members.slice(0, MOST_LINKS).map((member) => {
      const [text, focus] = link(member);
      return h("button.jv-link", { onclick: () => this.context.pick(focus) }, text);
    });
    const more = members.length - links.length;
    return h("span.jv-links", links, more > 0 && h("span.jv-muted", `and ${more} more`));
  }

  private kernelLinks(kernels: Kernel[]): Child {
    return this.links(kernels, (kernel) => [kernel.name, Focus.onKernels([kernel])]);
  }

  private handleLinks(handles: Handle[]): Child {
    return this.links(handles, (handle) => [`${handle.name} ${handle.id}`, new Focus([handle])]);
  }

  private keepButton(): Child {
    const { focus, state, structure, canAsk, activity } = this.context;
    const running = focus.handles.filter(({ kernels }) => kernels.length).map(({ id }) => id);
    if (
      !canAsk ||
      this.context.lowering.compiled ||
      structure.precision === "fp32" ||
      !running.length
    )
      return null;
    const kept = new Set(state.module?.kept);
    const keep = !running.every((id) => kept.has(id));
    const onclick = () =>
      this.context.ask("keep", { handles: keep ? running : focus.ids, keep }, "Lowering again");
    return h(
      "button.jv-button",
      { onclick, disabled: !!activity, class: keep ? "jv-primary" : "" },
      keep ? "Keep in fp32" : `Back to ${structure.precision}`,
    );
  }

  /** While the selection is the kernel to run next, the last one's result is of more use. */
  private valueSection(leading: Handle): Child {
    const { state, lowering, focus, next, host, canRun } = this.context;
    if (state.debugger?.method !== lowering.name || !canRun) return null;
    const { position } = state.debugger;
    const isNext = focus.kernels.length === 1 && focus.kernels[0] === next;
    if (focus.handles.length > 1 && focus.kernels.length !== 1) return null;
    const hasRun = ({ kernels }: Handle) =>
      kernels.every((kernel) => kernel.isHelper || kernel.position < position);
    const handle = isNext
      ? lowering.kernels
          .slice(0, position)
          .flatMap((kernel) => (kernel.isHelper ? [] : kernel.handles))
          .findLast(hasRun)
      : (focus.handles.findLast(({ kernels }) => kernels.length) ?? leading);
    if (!handle) return null;
    const key = [lowering, handle, position, state.debugger.sample?.number];
    if (!this.values?.key.every((part, at) => part === key[at])) {
      this.values = { key, element: valuesOf(host, handle.id) };
    }
    const title = isNext ? ["Last result: ", this.handleLinks([handle])] : "Value";
    return h("div.jv-value-box", h("div.jv-heading", title), this.values?.element);
  }

  private drawRanking(): void {
    const { lowering, scale } = this.context;
    const byTime =
      lowering.totalTime !== undefined && (isTimed(scale.measure) || !lowering.hasErrors);
    const amount = ({ time, accuracy }: Kernel) =>
      Math.min((byTime ? time : accuracy?.own) ?? 0, Number.MAX_VALUE);
    const ranked = (byTime ? lowering.kernels : mainKernels([...lowering.handles.values()]))
      .filter(amount)
      .sort((a, b) => amount(b) - amount(a))
      .slice(0, MOST_RANKED);
    const row = (kernel: Kernel) =>
      h(
        "button.jv-ranked.jv-row",
        { onclick: () => this.context.pick(Focus.onKernels([kernel])), title: kernel.name },
        h("span.jv-clip", kernel.title),
        h("span.jv-muted.jv-tail", h("bdi", kernel.scope)),
        h("span", byTime ? formatTime(kernel.time ?? 0) : formatError(kernel.accuracy?.own ?? 0)),
      );
    if (!ranked.length) return this.drawCensus();
    fill(this.head, h("b", byTime ? "Slowest kernels" : "Largest own errors"));
    fill(this.body, ranked.map(row));
  }

  private drawCensus(): void {
    const { kernels, compiled } = this.context.lowering;
    const nameOf = ({ op, title }: Kernel) => (compiled ? title : op);
    const row = (alike: Kernel[]) =>
      h(
        "button.jv-ranked.jv-row",
        { onclick: () => this.context.pick(Focus.onKernels(alike)) },
        h("span.jv-clip", { style: "grid-column: span 2", title: alike[0].op }, nameOf(alike[0])),
        h("span", alike.length.toLocaleString("en")),
      );
    const groups = unique(kernels.map(({ op }) => op))
      .map((op) => kernels.filter((kernel) => kernel.op === op))
      .sort((a, b) => b.length - a.length);
    fill(this.head, h("b", "Kernels by type"));
    fill(this.body, groups.map(row));
  }
}
