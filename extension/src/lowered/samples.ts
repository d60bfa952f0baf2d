/** The choice of sample, and words for which samples a number is of. */
import { fill, h } from "../base/dom";
import { plural } from "../base/format";
import type { Context } from "./context";
import { errorOf, type Group, type Output, type Samples } from "./data";
import { formatError } from "./measures";

const [ALL, SOME, FORGET] = ["all", "some", "forget"];

export function sampleText({ number }: Group): string {
  return number === null ? "an earlier sample" : `sample ${number}`;
}

/** Those that a fit would use: `all 20 samples`, `2 of 20 samples` */
export function measuredText({ measured, count }: Samples): string {
  return `${measured < count ? `${measured.toLocaleString("en")} of` : "all"} ${plural(count, "sample")}`;
}

export function outputText([sent]: Output): string {
  if (sent === undefined) return "not compared";
  return sent === null ? "not finite" : `off by ${formatError(errorOf(sent))}`;
}

const capitalised = (text: string) => text[0].toUpperCase() + text.slice(1);

export class SampleMenu {
  readonly element = h("select.jv-field.jv-samples", {
    "aria-label": "Sample",
    title: "What Compare runs. Profile and Debug take the worst of several.",
  });
  private drawn = "";

  constructor(private context: Context) {
    this.element.onchange = () => {
      const { value } = this.element;
      this.drawn = "";
      if (value === FORGET) context.ask("forget", {}, "Forgetting");
      else context.ask("use", { sample: value === ALL ? null : value }, "Comparing");
    };
  }

  draw(): void {
    const { verdict, activity, canRun } = this.context;
    const { element } = this;
    element.hidden = !verdict.samples?.inUse.count;
    element.disabled = !!activity || !canRun;
    // Filling it anew would close it, or undo a choice that is yet to be answered.
    const content = JSON.stringify(verdict.samples);
    if (!verdict.samples || element.hidden || content === this.drawn || (activity && !this.drawn))
      return;
    this.drawn = content;
    this.list(verdict.samples);
  }

  private list(samples: Samples): void {
    const { listed, count, measured, inUse } = samples;
    const option = (value: string, text: string) => h("option", { value }, capitalised(text));
    const alone = listed.find(({ number }) => number === inUse.number);
    const isSome = !alone && inUse.count < measured;
    fill(
      this.element,
      measured > 1 && option(ALL, measuredText(samples)),
      isSome && option(SOME, `the last ${inUse.count.toLocaleString("en")} samples`),
      listed.map(({ key, number, output }) =>
        option(key, `sample ${number}${key === alone?.key ? "" : `: ${outputText(output)}`}`),
      ),
      inUse.count < count && [h("hr"), option(FORGET, "forget the other samples")],
    );
    this.element.value = alone?.key ?? (isSome ? SOME : ALL);
  }
}
