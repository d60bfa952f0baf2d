/** The module's name, the choice of method and colour, and what can be run. */
import { fill, h, iconButton } from "../base/dom";
import { plural } from "../base/format";
import type { Context } from "./context";
import { errorOf } from "./data";
import { toleranceField } from "./debugger";
import { type Measure, MEASURES } from "./measures";
import { measuredText, SampleMenu } from "./samples";

const FIT = "Find a few handles to keep in fp32";

export interface ToolbarOptions {
  onMeasure(measure: Measure): void;
  onFullScreen(): void;
}

export class Toolbar {
  private title = h("span.jv-title");
  private about = h("span.jv-muted");
  private methods = h("select.jv-field", { "aria-label": "Method", title: "Method" });
  private samples: SampleMenu;
  private activity = h("span.jv-badge.jv-live.jv-activity");
  private colour = h("select.jv-field", { "aria-label": "Colour by", title: "Colour by" });
  private tolerance = toleranceField("Tolerance of the fit");
  private lastTolerance: number | undefined;
  private compare = this.action("Compare", "Measure each kernel's error", () =>
    this.context.ask("compare", {}, "Comparing"),
  );
  private profile = this.action("Profile", "Time each kernel", () =>
    this.context.ask("profile", {}, "Profiling"),
  );
  private fit = this.action("Fit to", FIT, () => {
    if (!this.tolerance.reportValidity()) return;
    this.context.ask("fit", { tolerance: this.tolerance.valueAsNumber }, "Fitting");
  });
  private fitting = h("span.jv-joined", this.fit, this.tolerance);
  private debug = this.action("Debug", "Step through the kernels", () =>
    this.context.debug(
      this.context.state.debugger?.method === this.context.lowering.name ? "close" : "open",
    ),
  );
  private actions = h("span.jv-actions", this.compare, this.profile, this.fitting, this.debug);
  readonly element: HTMLElement;

  constructor(
    private context: Context,
    options: ToolbarOptions,
  ) {
    const { colour, methods } = this;
    this.samples = new SampleMenu(context);
    colour.append(...Object.entries(MEASURES).map(([value, name]) => h("option", { value }, name)));
    colour.onchange = () => options.onMeasure(colour.value as Measure);
    methods.onchange = () =>
      context.openMethod(context.structure.methods[methods.selectedIndex].name);
    this.element = h(
      "div.jv-toolbar",
      [this.title, this.about, methods, this.activity, h("span.jv-spacer")],
      [this.samples.element, this.actions],
      h("span.jv-actions", colour, iconButton("expand", "Full screen", options.onFullScreen)),
    );
  }

  load(method: number): void {
    const { name, precision, backend, methods } = this.context.structure;
    fill(this.title, name);
    const kernels = plural(methods[method].kernels.name.length, "kernel");
    const reduced = precision.replace("-dynamic", "");
    const count = methods[method].kernels.precision.filter((own) => own.startsWith(reduced)).length;
    const share = backend && precision !== "fp32" ? `, ${count} in ${reduced}` : "";
    const lowered = `${backend ? `${precision} on ${backend}` : "debug info"} · ${kernels}${share}`;
    const { compiled } = methods[method];
    const graphs = plural(new Set(compiled?.graph).size, "graph");
    const compiler = `torch.compile${backend && ` on ${backend}`}`;
    fill(this.about, compiled ? `${compiler} · ${graphs} · ${kernels}` : lowered);
    fill(
      this.methods,
      methods.map((method) => h("option", method.name)),
    );
    this.methods.selectedIndex = method;
    this.methods.hidden = methods.length < 2;
  }

  draw(available: Measure[]): void {
    const { state, structure, scale, canRun, activity, lowering } = this.context;
    fill(this.activity, activity && `${activity}…`);
    this.activity.hidden = !activity;
    for (const option of this.colour.options) {
      option.disabled = !available.includes(option.value as Measure);
      option.hidden = option.value === "gain" && !lowering.compiled;
    }
    this.colour.value = scale.measure;
    this.samples.draw();
    this.drawFit();
    this.actions.hidden = !canRun;
    for (const button of [this.compare, this.profile, this.fit]) button.disabled = !!activity;
    this.fitting.hidden = structure.precision === "fp32" || !!lowering.compiled;
    this.profile.hidden = !this.context.can("profile");
    this.debug.hidden = !!state.module?.isDebugger || !this.context.can("step");
    this.debug.ariaPressed = String(state.debugger?.method === lowering.name);
  }

  /** It takes up the last fit's metric, and starts from that fit's tolerance. */
  private drawFit(): void {
    const { samples, choices } = this.context.verdict;
    const aim = `${FIT} for this ${choices?.metric ?? "relative error"}`;
    this.fit.title = samples && samples.count > 1 ? `${aim}, on ${measuredText(samples)}` : aim;
    const tolerance = choices ? errorOf(choices.tolerance) : Infinity;
    if (tolerance === this.lastTolerance || !Number.isFinite(tolerance)) return;
    this.lastTolerance = tolerance;
    this.tolerance.value = String(Number(tolerance.toPrecision(6)));
  }

  private action(label: string, title: string, onclick: () => void): HTMLButtonElement {
    return h("button.jv-button", { title, onclick }, label);
  }
}
