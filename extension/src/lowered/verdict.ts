/** What has been found, in a sentence, and the Python for a choice of handles in fp32. */
import { type Child, fill, h, svg } from "../base/dom";
import { formatTime, plural } from "../base/format";
import type { Context } from "./context";
import { type Choice, errorOf, type Output, type State } from "./data";
import { Focus, type Kernel } from "./lowering";
import { formatError, TOLERANCE, toneOf } from "./measures";

const TRIALS = { width: 120, height: 20, decades: 4 };
const COPIED_MS = 1500;

function outputBadge([sent]: Output): Child {
  if (sent === undefined) return null;
  const error = errorOf(sent);
  const text = Number.isFinite(error) ? `off by ${formatError(error)}` : "not finite";
  const title = "The relative error of the worst output";
  return h("span.jv-badge.jv-output", { class: toneOf(error), title }, `Output ${text}`);
}

/** A bar for each trial of a fit, as high as its error. */
function trialBars(trials: State["trials"]): SVGElement {
  const { height, decades } = TRIALS;
  const pitch = Math.min(TRIALS.width / trials.length, 6);
  const bars = trials.map(([kept, sent], index) => {
    const error = errorOf(sent);
    const rise = Math.min(Math.max(1 + Math.log10(error) / decades, 0.1), 1) * height;
    const box = { x: index * pitch, y: height - rise, width: pitch * 0.75, height: rise };
    const hint = `${plural(kept, "handle")} in fp32: ${formatError(error)}`;
    return svg("rect", box, { class: toneOf(error) }, svg("title", hint));
  });
  const size = { width: pitch * trials.length, height };
  return svg("svg.jv-trials", size, { role: "img", "aria-label": "Trials" }, bars);
}

export class Verdict {
  private sentence = h("div.jv-bar.jv-verdict");
  private code = h("code.jv-mono");
  private copy = h("button.jv-button", { onclick: () => this.copyCode() }, "Copy");
  private python = h("div.jv-bar.jv-python", { "aria-label": "Python" }, this.code, this.copy);
  readonly element = h("div.jv-findings", this.sentence, this.python);

  constructor(private context: Context) {}

  draw(): void {
    const { state } = this.context;
    const { variant, running } = state;
    // A comparison since the fit is the later news.
    const isFitLatest = !state.output.length && running !== "compare";
    const [fit, trials] = isFitLatest ? [state.fit, state.trials] : [null, []];
    const choice = running === "fit_precision" ? null : variant?.shown ? variant : fit;
    let parts: Child;
    if (running === "fit_precision") parts = this.fitting();
    else if (variant?.shown) parts = [outputBadge(variant.output), this.change(variant)];
    else if (fit) parts = this.fitted(fit);
    else parts = [outputBadge(trials.length ? [trials[0][1]] : state.output), this.finding()];
    fill(this.sentence, parts, h("span.jv-spacer"), this.switcher());
    this.sentence.hidden = !this.sentence.textContent;
    this.python.hidden = !choice;
    if (choice && this.code.textContent !== choice.python) this.code.textContent = choice.python;
  }

  private link(kernel: Kernel): Child {
    const onclick = () => this.context.pick(Focus.onKernels([kernel]));
    return h("button.jv-link", { onclick }, kernel.title, kernel.scope && ` in ${kernel.scope}`);
  }

  private finding(): Child {
    const { lowering, state, scale } = this.context;
    const { totalTime, kernels, hasErrors } = lowering;
    const say = (...words: Child[]) => h("span.jv-clip", words);
    if (totalTime && (scale.measure === "time" || !hasErrors)) {
      const slowest = kernels.reduce((a, b) => ((b.time ?? 0) > (a.time ?? 0) ? b : a));
      const share = Math.round((100 * (slowest.time ?? 0)) / totalTime);
      const total = `The kernels take ${formatTime(totalTime)}. The slowest, with ${share}%, is `;
      return say(total, this.link(slowest));
    }
    const culprit = lowering.culprit();
    if (culprit?.accuracy) {
      const { own } = culprit.accuracy;
      if (!Number.isFinite(own))
        return say("NaN or infinity first comes from ", this.link(culprit));
      if (own > 10 * TOLERANCE) return say("It first goes wrong at ", this.link(culprit));
      return say(`The largest own error, ${formatError(own)}, is that of `, this.link(culprit));
    }
    if (hasErrors) return say("Every kernel agrees with the source.");
    if (!state.module || state.running) return null;

    return h(
      "span.jv-muted.jv-clip",
      state.module.sampled === lowering.name
        ? "Compare finds each kernel's error, and Profile its time."
        : [
            "Call ",
            h("code", "compare"),
            " or ",
            h("code", "profile"),
            " on a sample, and this view fills in.",
          ],
    );
  }

  private fitting(): Child {
    const { trials } = this.context.state;
    const [kept, error] = trials.at(-1) ?? [];
    if (kept === undefined || error === undefined) return h("span", "Fitting the precision…");
    const outcome = `${plural(kept, "handle")} in fp32, off by ${formatError(errorOf(error))}`;
    return [trialBars(trials), h("span.jv-clip", `Trial ${trials.length}: ${outcome}`)];
  }

  private fitted({ kept, output: [error] }: Choice): Child {
    const { state, canAsk, activity } = this.context;
    const onclick = () => this.context.ask("keep", { handles: kept }, "Lowering again");
    const outcome = error === undefined ? "" : `, and is off by ${formatError(errorOf(error))}`;
    const trials = plural(state.trials.length, "trial");
    return [
      outputBadge(state.trials.length ? [state.trials[0][1]] : []),
      trialBars(state.trials),
      h(
        "span.jv-clip",
        `After ${trials}, the fit keeps `,
        this.keptLink(kept),
        " in fp32",
        outcome,
      ),
      canAsk && h("button.jv-button", { onclick, disabled: !!activity }, "Show the fit"),
    ];
  }

  private keptLink(kept: number[]): Child {
    const onclick = () => this.context.pick(new Focus(this.context.lowering.find(kept)));
    return h("button.jv-link", { onclick }, plural(kept.length, "handle"));
  }

  private change({ kept, before: [before], output: [after] }: NonNullable<State["variant"]>) {
    const was = before === undefined ? "" : ` (${formatError(errorOf(before))} before)`;
    const isWrong = after !== undefined && errorOf(after) > TOLERANCE;
    return [
      h("span", "with ", this.keptLink(kept), ` in fp32${was}.`),
      (isWrong || this.context.scale.measure === "time") && this.finding(),
    ];
  }

  private switcher(): Child {
    const { state, canAsk, activity } = this.context;
    if (!state.variant || !canAsk) return null;
    const disabled = !!activity;
    const side = (label: string, variant: boolean) =>
      h(
        "button",
        { onclick: () => this.context.ask("show", { variant }, ""), disabled },
        { "aria-pressed": String(state.variant?.shown === variant) },
        label,
      );
    const discard = () => this.context.ask("discard", {}, "");
    return [
      h("div.jv-segments", side("Before", false), side("After", true)),
      h("button.jv-link", { onclick: discard, disabled }, "Discard"),
    ];
  }

  /** The text stays selected, for pages that may not write to the clipboard. */
  private async copyCode(): Promise<void> {
    getSelection()?.selectAllChildren(this.code);
    await navigator.clipboard.writeText(this.code.textContent);
    fill(this.copy, "Copied");
    setTimeout(() => fill(this.copy, "Copy"), COPIED_MS);
  }
}
