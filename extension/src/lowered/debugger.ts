/** The debugger's buttons, where it stands, and its breakpoints. */
import { type Child, fill, h, svg } from "../base/dom";
import type { Context } from "./context";
import type { DebuggerState } from "./data";
import { Focus, type Kernel } from "./lowering";
import { TOLERANCE } from "./measures";
import { sampleText } from "./samples";

const MOVES = [
  ["resume", "Resume", "Run to the next breakpoint", "M4.5 3v10l8-5Z"],
  ["step", "Step", "Run the next kernel", "M8 2v7M5 6.5l3 3 3-3M8 13v.1"],
  [
    "step_over",
    "Step over",
    "Run to the end of this scope",
    "M2 9a6 6 0 0 1 11.5-1M14 4v4h-4M8 12v.1",
  ],
  ["restart", "Restart", "Go back to the start", "M3 6.5A5.2 5.2 0 1 1 3.200 10M2.500 2.500v4h4"],
] as const;

const OFFENCES = { nonfinite: "Not finite after", inaccurate: "Inaccurate after" };
const STOPS = { breakpoint: "Breakpoint before", error: "Failed in" };

/** The kernel to look at: the one that offended, or else the next. */
export function kernelAt({ position, reason }: DebuggerState, kernels: Kernel[]) {
  return kernels.at(reason in OFFENCES || reason === "end" ? position - 1 : position);
}

export class DebuggerBar {
  private buttons = MOVES.map(([action, label, title, d]) =>
    h(
      "button.jv-button",
      { title, onclick: () => this.context.debug(action) },
      svg("svg.jv-icon", { viewBox: "0 0 16 16", "aria-hidden": "true" }, svg("path", { d })),
      label,
    ),
  );
  private status = h("span.jv-debugger-status", { role: "status" });
  private nonfinite = h("input", { type: "checkbox" });
  private inaccurate = h("input", { type: "checkbox" });
  private tolerance = toleranceField("Error to stop at");
  private breakpoints = h("span.jv-breakpoints");
  readonly element = h(
    "div.jv-bar.jv-debugger",
    { role: "toolbar", "aria-label": "Debugger" },
    this.buttons,
    this.status,
    this.breakpoints,
    h(
      "span.jv-actions",
      h("label.jv-check", this.nonfinite, "Stop at NaN or ∞"),
      h("label.jv-check", this.inaccurate, "at an error over"),
      this.tolerance,
    ),
  );
  private drawn = "";

  constructor(private context: Context) {
    const { nonfinite, inaccurate, tolerance } = this;
    nonfinite.onchange = () => context.debug("break_on_nonfinite", { enabled: nonfinite.checked });
    inaccurate.onchange = tolerance.onchange = ({ target }) => {
      const enabled = (inaccurate.checked || target === tolerance) && tolerance.reportValidity();
      inaccurate.checked = enabled;
      context.debug("break_on_error", { tolerance: enabled ? tolerance.valueAsNumber : null });
    };
  }

  draw(): void {
    const { state, lowering, canRun } = this.context;
    const at = state.debugger;
    this.element.hidden = at?.method !== lowering.name;
    if (!at || this.element.hidden) return;
    for (const input of this.element.querySelectorAll("input")) input.disabled = !canRun;
    this.buttons.forEach((button, index) => {
      button.disabled = !canRun || (at.position >= lowering.kernels.length && index < 3);
    });
    // A box that was just ticked must not flick back while the kernel has yet to answer.
    const settings = JSON.stringify([at.nonfinite, at.tolerance]);
    if (settings !== this.drawn) {
      this.nonfinite.checked = at.nonfinite;
      this.inaccurate.checked = at.tolerance !== null;
      if (at.tolerance !== null) this.tolerance.value = String(at.tolerance);
    }
    this.drawn = settings;
    fill(this.status, this.describe(at));
    const chip = ({ target }: DebuggerState["breakpoints"][number]) =>
      h(
        "button.jv-badge.jv-bad",
        { onclick: () => this.context.debug("clear", { target }), disabled: !canRun },
        { title: `Remove the breakpoint at ${target}` },
        typeof target === "number" ? `handle ${target}` : target.replace(/.*[/\\]/, ""),
        " ×",
      );
    fill(this.breakpoints, at.breakpoints.map(chip));
  }

  private sample({ sample }: DebuggerState): string {
    const count = this.context.verdict.samples?.count ?? 0;
    if (!sample || (count < 2 && sample.number !== null)) return "";
    return ` on ${sampleText(sample)}`;
  }

  private describe(at: DebuggerState): Child {
    const { kernels } = this.context.lowering;
    const kernel = kernelAt(at, kernels);
    if (!kernel || at.reason === "end")
      return [h("b", "Finished"), h("span.jv-muted", this.sample(at))];
    const words: Partial<Record<string, string>> = { ...OFFENCES, ...STOPS };
    const onclick = () => this.context.pick(Focus.onKernels([kernel]));
    const isAlarm = at.reason in OFFENCES || at.reason === "error";
    return [
      h("b", { class: isAlarm && "jv-alarm" }, words[at.reason] ?? "Before", " "),
      h("button.jv-link", { onclick }, kernel.name),
      h("span.jv-muted", ` · ${at.position} of ${kernels.length} have run${this.sample(at)}`),
    ];
  }
}

export function toleranceField(label: string): HTMLInputElement {
  const attributes = { type: "number", min: 0, step: "any", required: true, value: TOLERANCE };
  return h("input.jv-field.jv-tolerance", attributes, { "aria-label": label, title: label });
}
