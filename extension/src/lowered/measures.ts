/** Colours and words for errors, times and precisions. */
import { formatTime } from "../base/format";
import type { Paint } from "../graph/emphasis";
import { type Handle, type Kernel, type Lowering, timeOf, unique, worstOf } from "./lowering";

export const MEASURES = {
  own: "Own error",
  error: "Error",
  time: "Time",
  gain: "Gain on eager",
  precision: "Precision",
  kind: "Kind of op",
};

export type Measure = keyof typeof MEASURES;

/** What `fit_precision` and the debugger accept by default. */
export const TOLERANCE = 1e-2;
/** The hottest colour is for no less than this error, so a sound model does not look alarming. */
const HOT = 10 * TOLERANCE;
const WARM_DECADES = 2;
/** Times that are closer than this ratio count as the same. */
const LEAST_GAIN = 1.1;

export function formatError(error: number): string {
  if (!Number.isFinite(error)) return "∞";
  if (error === 0) return "0";
  return (error >= 1e-2 && error < 99 ? error.toPrecision(2) : error.toExponential(1)).replace(
    "+",
    "",
  );
}

/** `3.1× faster` */
export function formatGain(time: number, eager: number): string {
  if (!eager) return "no eager work";
  const ratio = Math.max(time / eager, eager / time);
  if (ratio < LEAST_GAIN) return "as fast";
  return `${ratio < 10 ? ratio.toFixed(1) : Math.round(ratio)}× ${time < eager ? "faster" : "slower"}`;
}

/** Whether the colours are of times, and not of errors. */
export function isTimed(measure: Measure | null): boolean {
  return measure === "time" || measure === "gain";
}

export function toneOf(error: number): string {
  return error <= TOLERANCE ? "jv-good" : error < HOT ? "jv-warn" : "jv-bad";
}

export function precisionColour(precision: string): string {
  return `var(--jv-${/^(fp32|fp16|int8|int8-weights)$/.test(precision) ? precision : "wire"})`;
}

/** The kernels that do these handles' work, without the conversions around them. */
export function mainKernels(handles: Handle[]): Kernel[] {
  return unique(handles.flatMap(({ kernels }) => kernels.slice(0, 1)));
}

/** How many kernels there are of each precision, the commonest first. */
export function precisionCounts(kernels: Kernel[]): [string, number][] {
  const counts = new Map<string, number>();
  for (const { precision } of kernels) {
    if (precision) counts.set(precision, (counts.get(precision) ?? 0) + 1);
  }
  return [...counts].sort(([, a], [, b]) => b - a);
}

export class Scale {
  private hottest = { own: HOT, error: HOT };

  constructor(
    private lowering: Lowering,
    readonly measure: Measure,
  ) {
    for (const { accuracy } of lowering.kernels) {
      for (const key of ["own", "error"] as const) {
        this.hottest[key] = Math.max(this.hottest[key], Math.min(accuracy?.[key] ?? 0, 1));
      }
    }
  }

  errorHeat(key: "own" | "error", error: number): number {
    return Math.min(Math.max(1 + Math.log10(error / this.hottest[key]) / WARM_DECADES, 0), 1);
  }

  /** Errors are those of `parts`. Times are relative to `longest`. */
  paint(
    parts: (Handle | Kernel)[],
    kernels: Kernel[],
    longest = this.lowering.totalTime,
  ): Paint | null {
    const { measure } = this;
    if (measure === "own" || measure === "error") {
      const error = worstOf(parts)?.[measure];
      if (!error) return null;
      if (!Number.isFinite(error)) return { colour: "var(--jv-bad)", note: "not finite" };
      return { heat: this.errorHeat(measure, error), note: formatError(error) };
    }
    if (measure === "time") {
      const time = timeOf(kernels);
      return time && longest ? { heat: Math.sqrt(time / longest), note: formatTime(time) } : null;
    }
    if (measure === "gain") {
      const [time, eager] = [timeOf(kernels), timeOf(kernels, "eagerTime")];
      if (!time || eager === undefined) return null;
      const strength = Math.round(100 * Math.min(Math.abs(Math.log2(eager / time)) / 2, 1));
      const tone = `var(--jv-${time < eager ? "fp16" : "hot"}) ${strength}%`;
      return {
        colour: `color-mix(in srgb, ${tone}, var(--jv-wire))`,
        note: formatGain(time, eager),
      };
    }
    if (measure === "kind") return null;
    const [most, ...others] = precisionCounts(kernels);
    if (!most) return null;
    const full = [most, ...others].find(([precision]) => precision === "fp32");
    if (!others.length || !full) return { colour: precisionColour(most[0]), note: most[0] };
    const reduced = precisionColour((most === full ? others[0] : most)[0]);
    const share = Math.round((100 * full[1]) / kernels.length);
    return {
      colour: `color-mix(in srgb, var(--jv-fp32) ${share}%, ${reduced})`,
      note: `${full[1].toLocaleString("en")} of ${kernels.length.toLocaleString("en")} in fp32`,
    };
  }
}
