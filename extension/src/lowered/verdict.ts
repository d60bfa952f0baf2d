/** What has been found, in a sentence, and the Python for a choice of handles in fp32. */
import { type Child, fill, h, svg } from "../base/dom";
import { formatBytes, formatTime, plural } from "../base/format";
import type { Context } from "./context";
import { type Choice, errorOf, type MethodVerdict, type Output, type SentError } from "./data";
import { Focus, type Handle, type Kernel } from "./lowering";
import { formatError, formatGain, isTimed, TOLERANCE, toneOf } from "./measures";
import { outputText, sampleText } from "./samples";

const TRIALS = { width: 120, height: 20, decades: 4 };
const COPIED_MS = 1500;

function outputBadge(output: Output): Child {
  const [sent] = output;
  if (sent === undefined) return null;
  const look = { class: toneOf(errorOf(sent)), title: "The relative error of the worst output" };
  return h("span.jv-badge.jv-output", look, `Output ${outputText(output)}`);
}

/** The user's own test comes first, if the module on screen is one that a fit tried. */
function metricBadge({ choices }: MethodVerdict): Child {
  const shown = choices?.tried.find(({ isShown }) => isShown);
  if (!choices?.metric || !shown) return null;
  const [error, tolerance] = [errorOf(shown.error), errorOf(choices.tolerance)];
  const title = `On the fit's worst sample. The tolerance is ${formatError(tolerance)}.`;
  const text = `${choices.metric} ${shown.isBound ? "≥ " : ""}${formatError(error)}`;
  return h(
    "span.jv-badge.jv-metric",
    { class: error <= tolerance ? "jv-good" : "jv-bad", title },
    text,
  );
}

function spaced(part: Child): Child {
  return Array.isArray(part) ? part.map(spaced) : part && [part, " "];
}

function worstSample({ samples }: MethodVerdict) {
  const errorAt = ({ output }: { output: Output }) =>
    Math.min(errorOf(output[0] ?? null), Number.MAX_VALUE);
  const compared = samples?.listed.filter(({ output }) => output.length) ?? [];
  return compared.sort((a, b) => errorAt(b) - errorAt(a)).at(0);
}

/** A bar for each trial of a fit, as high as its error. */
function trialBars({ trials, choices }: MethodVerdict): SVGElement {
  const { height, decades } = TRIALS;
  const pitch = Math.min(TRIALS.width / trials.length, 6);
  const tone = (error: number) =>
    !choices ? toneOf(error) : error <= errorOf(choices.tolerance) ? "jv-good" : "jv-warn";
  const bars = trials.map(([kept, sent], index) => {
    const error = errorOf(sent);
    const rise = Math.min(Math.max(1 + Math.log10(error) / decades, 0.1), 1) * height;
    const box = { x: index * pitch, y: height - rise, width: pitch * 0.75, height: rise };
    const hint = `${plural(kept, "handle")} in fp32: ${formatError(error)}`;
    return svg("rect", box, { class: tone(error) }, svg("title", hint));
  });
  const size = { width: pitch * trials.length, height };
  return svg("svg.jv-trials", size, { role: "img", "aria-label": "Trials" }, bars);
}

/** Of all the kernels' time. A smaller one is within the noise of the timings. */
const LEAST_LOSS = 0.02;

export class VerdictBar {
  private words = h("div.jv-words");
  private changes = h("div.jv-actions");
  private sentence = h("div.jv-bar.jv-verdict", this.words, this.changes);
  private code = h("code.jv-mono");
  private copy = h("button.jv-button", { onclick: () => this.copyCode() }, "Copy");
  private python = h("div.jv-bar.jv-python", { "aria-label": "Python" }, this.code, this.copy);
  readonly element = h("div.jv-findings", this.sentence, this.python);

  constructor(private context: Context) {}

  draw(): void {
    const { variant, running } = this.context.state;
    const { fit, output } = this.context.verdict;
    const choice = running === "fit_precision" ? null : variant?.shown ? variant : fit;
    const badge = [metricBadge(this.context.verdict), outputBadge(output), this.judged()];
    let parts: Child;
    if (running === "fit_precision") parts = this.fitting();
    else if (variant?.shown) parts = [badge, this.change(variant)];
    else if (fit) parts = [badge, this.fitted(fit)];
    else parts = [badge, this.finding()];
    fill(this.words, spaced([parts, !running && [this.worseSample(), this.worseMethods()]]));
    fill(this.changes, this.switcher());
    this.sentence.hidden = !this.sentence.textContent;
    this.python.hidden = !choice;
    if (choice && this.code.textContent !== choice.python) this.code.textContent = choice.python;
  }

  private judged(): Child {
    const { samples, output } = this.context.verdict;
    if (!samples || !output.length || (samples.count < 2 && samples.judged.number !== null))
      return null;
    const { judged, count } = samples;
    const among = count > judged.count ? `, out of ${count.toLocaleString("en")}` : "";
    const worst = `worst of ${plural(judged.count, "sample")}${among}`;
    return h("span.jv-muted", `(${judged.count > 1 ? worst : `on ${sampleText(judged)}`})`);
  }

  /** A good badge must not hide a fault that is known elsewhere. */
  private elsewhere(name: string, output: Output, onclick: () => void, disabled = false): Child {
    const severity = ([sent]: Output) => (sent === undefined ? 0 : errorOf(sent));
    if (severity(output) <= Math.max(severity(this.context.verdict.output), TOLERANCE)) return null;
    const look = { class: toneOf(severity(output)), title: "Show it" };
    return h("button.jv-badge", look, { onclick, disabled }, `${name}: ${outputText(output)}`);
  }

  private worseSample(): Child {
    const { verdict, canRun, activity } = this.context;
    const worst = worstSample(verdict);
    if (!worst) return null;
    const use = () => this.context.ask("use", { sample: worst.key }, "Comparing");
    return this.elsewhere(`Sample ${worst.number}`, worst.output, use, !canRun || !!activity);
  }

  private worseMethods(): Child {
    const { state, verdict, structure } = this.context;
    return state.verdicts
      .filter(
        (other) => other !== verdict && structure.methods.some(({ name }) => name === other.method),
      )
      .map((other) =>
        this.elsewhere(other.method, worstSample(other)?.output ?? other.output, () =>
          this.context.openMethod(other.method),
        ),
      );
  }

  /** An op within a fused kernel, with its line and which side is right about it. */
  private blame(kernel: Kernel): Child {
    const { lowering } = this.context;
    const handle = lowering.blamed(kernel);
    const onclick = () => handle && this.context.pick(new Focus([handle]));
    const link = handle
      ? h("button.jv-link", { onclick }, `${handle.name} at ${lowering.placeOf(handle)}`)
      : this.link(kernel);
    const error = ({ accuracy }: Handle) => Math.min(accuracy?.error ?? 0, Number.MAX_VALUE);
    const nearer = kernel.handles.reduce((a, b) => (error(b) >= error(a) ? b : a)).remark?.nearer;
    return [link, nearer && nearer !== "neither" ? `. The ${nearer} side is nearer float64.` : "."];
  }

  private againstEager(): Child {
    const { lowering, scale, state } = this.context;
    const { totalTime, totalEagerTime, hasErrors, hasRandom, kernels } = lowering;
    if (totalTime && totalEagerTime !== undefined && (isTimed(scale.measure) || !hasErrors)) {
      const loss = ({ time = 0, eagerTime = 0 }: Kernel) => time - eagerTime;
      const worst = kernels.reduce((a, b) => (loss(b) > loss(a) ? b : a));
      const times = `The kernels take ${formatTime(totalTime)}, and the eager ops that they replaced ${formatTime(totalEagerTime)}`;
      const lost = loss(worst) > LEAST_LOSS * totalTime && [
        ` The largest loss, ${formatTime(loss(worst))}, is that of `,
        this.link(worst),
        ".",
      ];
      return h("span", `${times}: ${formatGain(totalTime, totalEagerTime)}.`, lost);
    }
    if (state.running || !(hasErrors || hasRandom)) return null;
    const culprit = lowering.culprit();
    const own = culprit?.accuracy?.own ?? 0;
    const lead =
      own > TOLERANCE
        ? "Compiled and eager part at "
        : `The largest own error, ${formatError(own)}, is that of `;
    return h(
      "span",
      culprit
        ? [lead, this.blame(culprit)]
        : hasErrors && "Every value that was compared agrees with eager.",
      hasRandom && " Random ops draw other numbers when compiled, so what follows them differs.",
    );
  }

  private link(kernel: Kernel): Child {
    const onclick = () => this.context.pick(Focus.onKernels([kernel]));
    const title = this.context.lowering.compiled ? kernel.name : kernel.title;
    const scope = kernel.scope.split(/(?<=\.)/).map((step) => [step, h("wbr")]);
    return h("button.jv-link", { onclick }, title, kernel.scope && [" in ", scope]);
  }

  private finding(): Child {
    const { lowering, state, scale, verdict } = this.context;
    const { totalTime, kernels, hasErrors } = lowering;
    const say = (...words: Child[]) => h("span", words);
    const againstEager = lowering.compiled && this.againstEager();
    if (againstEager) return againstEager;
    if (totalTime && (scale.measure === "time" || !hasErrors)) {
      const slowest = kernels.reduce((a, b) => ((b.time ?? 0) > (a.time ?? 0) ? b : a));
      const share = Math.round((100 * (slowest.time ?? 0)) / totalTime);
      const total = `The kernels take ${formatTime(totalTime)}. The slowest, with ${share}%, is `;
      return say(total, this.link(slowest));
    }
    if (hasErrors && !verdict.output.length && !state.running && verdict.samples)
      return say("The comparison did not finish, so these errors are not the whole story.");
    const culprit = lowering.culprit();
    if (culprit?.accuracy) {
      const { own } = culprit.accuracy;
      if (!Number.isFinite(own))
        return say("NaN or infinity first comes from ", this.link(culprit));
      if (own > 10 * TOLERANCE) return say("It first goes wrong at ", this.link(culprit));
      return say(`The largest own error, ${formatError(own)}, is that of `, this.link(culprit));
    }
    if ((!state.module && !hasErrors) || state.running) return null;
    if (hasErrors) return say("Every kernel agrees with the source.");
    const tried = verdict.choices?.tried ?? [];
    const fit = tried.find(({ isFit, isShown }) => isFit && isShown);
    if (fit) {
      const kept = fit.kept ? this.keptLink(state.module?.kept ?? []) : "nothing";
      const lead = `After ${plural(tried.length, "trial")}, the fit keeps `;
      return say(lead, kept, ` in fp32, for a file of ${formatBytes(fit.bytes)}.`);
    }
    return h(
      "span.jv-muted",
      verdict.samples?.inUse.count || this.context.canRun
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

  private offBy(error: SentError, lead = ""): string {
    const [metric, amount] = [this.context.verdict.choices?.metric, formatError(errorOf(error))];
    return metric ? `with ${metric} at ${amount}` : `${lead}off by ${amount}`;
  }

  private fitting(): Child {
    const { trials } = this.context.verdict;
    const [kept, error] = trials.at(-1) ?? [];
    if (kept === undefined || error === undefined) return h("span", "Fitting the precision…");
    const outcome = `${plural(kept, "handle")} in fp32, ${this.offBy(error)}`;
    return [trialBars(this.context.verdict), h("span", `Trial ${trials.length}: ${outcome}`)];
  }

  private fitted({ kept, output: [error] }: NonNullable<MethodVerdict["fit"]>): Child {
    const { verdict, canAsk, activity } = this.context;
    const onclick = () => this.context.ask("keep", { handles: kept }, "Lowering again");
    const outcome = error === undefined ? "" : `, ${this.offBy(error, "and is ")}`;
    const trials = plural(verdict.trials.length, "trial");
    return [
      trialBars(verdict),
      h("span", `After ${trials}, the fit keeps `, this.keptLink(kept), " in fp32", outcome),
      canAsk && h("button.jv-button", { onclick, disabled: !!activity }, "Show the fit"),
    ];
  }

  private keptLink(kept: number[]): Child {
    const onclick = () => this.context.pick(new Focus(this.context.lowering.find(kept)));
    return h("button.jv-link", { onclick }, plural(kept.length, "handle"));
  }

  private change({ kept }: Choice): Child {
    const [[before], [after]] = [this.context.verdict.before, this.context.verdict.output];
    const was = before === undefined ? "" : ` (${formatError(errorOf(before))} before)`;
    const isWrong = after !== undefined && errorOf(after) > TOLERANCE;
    return [
      h("span", "with ", this.keptLink(kept), ` in fp32${was}.`),
      (isWrong || this.context.scale.measure === "time") && this.finding(),
    ];
  }

  private switcher(): Child {
    const { state, canAsk, activity } = this.context;
    if (!canAsk) return null;
    const disabled = !!activity;
    const side = (label: string, variant: boolean) =>
      h(
        "button",
        { onclick: () => this.context.ask("show", { variant }, ""), disabled },
        { "aria-pressed": String(state.variant?.shown === variant) },
        label,
      );
    const link = (label: string, name: string, activity: string) =>
      h("button.jv-link", { onclick: () => this.context.ask(name, {}, activity), disabled }, label);
    return [
      state.variant && h("div.jv-segments", side("Before", false), side("After", true)),
      state.module?.canUndo && link("Undo", "undo", "Lowering again"),
      state.variant && link("Discard", "discard", ""),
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
