/** The code that was generated for the selected kernel. A line that stores leads to its ops. */
import { fill, h, scrollWithin } from "../base/dom";
import { listing } from "../base/listing";
import type { Context } from "./context";
import { Focus, type Kernel } from "./lowering";

const OUTPUT = /\b(?:in_)?out_ptr\d+\b/g;
/** As C++ and Triton write a store. */
const STORE = /\bstore\w*\(|out_ptr\d+\[.*\] [-+]?= |atomic_add/;

export class CodeColumn {
  private choice = h("select.jv-file", { "aria-label": "Kernel" });
  private body = h("div.jv-column-body");
  readonly element = h(
    "section.jv-column.jv-code-column",
    { "aria-label": "Generated code", hidden: true },
    h("div.jv-column-head", h("b", "Code"), this.choice),
    this.body,
  );
  private shown: Kernel | undefined;
  /** The handles that each line stores, by its number. */
  private stores = new Map<number, number[]>();
  private picked: Focus | null = null;

  constructor(private context: Context) {
    this.choice.onchange = () =>
      context.pick(Focus.onKernels([context.lowering.kernels[Number(this.choice.value)]]));
  }

  load(): void {
    const { compiled, kernels } = this.context.lowering;
    this.element.hidden = !compiled || !kernels.length;
    this.shown = undefined;
    if (!compiled || !kernels.length) return;
    const titleOf = ({ position }: Kernel) =>
      `Graph ${compiled.graph[position]}, ${compiled.stage[position] ? "backward" : "forward"}`;
    const groups: HTMLOptGroupElement[] = [];
    for (const kernel of kernels) {
      const label = titleOf(kernel);
      if (groups.at(-1)?.label !== label) groups.push(h("optgroup", { label }));
      groups.at(-1)?.append(h("option", { value: kernel.position }, kernel.name));
    }
    fill(this.choice, groups);
    this.list(kernels.find((kernel) => this.definitionOf(kernel)) ?? kernels[0]);
  }

  showFocus(): void {
    const { focus } = this.context;
    if (!this.shown) return;
    const own = focus.leading?.kernels.find((kernel) => focus.kernels.includes(kernel));
    const kernel = focus.kernels.includes(this.shown) ? this.shown : (own ?? focus.kernels[0]);
    if (kernel && kernel !== this.shown) this.list(kernel);
    const chosen = new Set(focus.ids);
    const rows = [...this.body.querySelectorAll<HTMLElement>(".jv-line")];
    const marked = rows.filter((row) =>
      row.classList.toggle(
        "jv-marked",
        !!this.stores.get(Number(row.dataset.line))?.some((id) => chosen.has(id)),
      ),
    );
    this.body.classList.toggle("jv-elsewhere", !kernel && focus.handles.length > 0);
    if (focus !== this.picked && marked[0]?.parentElement)
      scrollWithin(marked[0].parentElement, marked[0], true);
  }

  private definitionOf({ position }: Kernel): string {
    const { compiled } = this.context.lowering;
    return compiled?.definitions[compiled.definition[position]] ?? "";
  }

  private list(kernel: Kernel): void {
    const { lowering } = this.context;
    const { position } = (this.shown = kernel);
    this.choice.value = String(position);
    const outputs = lowering.compiled?.outputs[position] ?? {};
    const parts = [this.definitionOf(kernel), lowering.compiled?.call[position]].filter(Boolean);
    const lines = parts
      .join("\n\n")
      .split("\n")
      .map((text, at): [number, string] => [at + 1, text]);
    this.stores.clear();
    for (const [number, text] of lines) {
      const [target] = (STORE.test(text) && text.match(OUTPUT)) || [];
      if (target && outputs[target]) this.stores.set(number, outputs[target]);
    }
    const onPick = (number: number) => {
      const handles = lowering.find(this.stores.get(number) ?? []);
      this.picked = handles.length ? new Focus(handles, [kernel]) : Focus.onKernels([kernel]);
      this.context.pick(this.picked);
    };
    const none = h("div.jv-empty", "Its back end gave no code for it.");
    fill(
      this.body,
      parts.length ? listing(lines, { marked: [], pickable: { has: () => true }, onPick }) : none,
    );
  }
}
