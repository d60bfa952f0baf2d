/** Reads what notebooks have stored in an earlier format. */
import type { Choice, LoweredData, MethodVerdict, Output } from "./data";

/** It had one verdict for the whole module. */
export type FirstFormat = Omit<
  LoweredData,
  "format" | "method" | "verdicts" | "variant" | "module"
> &
  Pick<MethodVerdict, "output" | "trials" | "fit"> & {
    format?: undefined;
    variant: (Choice & { shown: boolean; before: Output }) | null;
    module: { sampled: string | null; kept: number[]; isDebugger: boolean } | null;
  };

export function upgrade(data: LoweredData | FirstFormat): LoweredData {
  if (data.format) return data;
  const { output, trials, fit, variant, module, rows, structure } = data;
  const measured = structure?.methods.find(({ handles }) => handles.id.includes(rows[0]?.[0]));
  const method = measured?.name ?? module?.sampled ?? null;
  // A comparison since the fit is the later news.
  const fitting = output.length
    ? { output, trials: [], fit: null }
    : { output: trials.slice(0, 1).map(([, error]) => error) as Output, trials, fit };
  const before = variant?.before ?? [];
  return {
    ...data,
    format: 2,
    method,
    verdicts: method === null ? [] : [{ method, before, samples: null, ...fitting }],
    module: module && { ...module, isAnswering: false, canUndo: false },
  };
}
