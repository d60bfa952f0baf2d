/** Relative error as colour on a graph, for any view that sets one run against another. */
import { formatNumber } from "../base/format";
import type { Paint, Painter } from "./emphasis";

/** Null stands for an error that is not finite, as JSON has no infinity. */
export type RelativeError = number | null;

/** The scale is fixed, so that a colour means the same in every graph. */
const PALEST = 1e-4;
const LEAST_HEAT = 0.08;

/** `12%`, `0.3%`, `2e-7`, `15×` */
export function errorText(error: RelativeError): string {
  if (error === null) return "NaN or inf";
  if (error >= 10) return `${formatNumber(error, 2)}×`;
  if (error < PALEST) return formatNumber(error, 1);
  return `${formatNumber(100 * error, error < 1 ? 2 : 3)}%`;
}

export function errorPaint(error: RelativeError): Paint {
  if (error === null) return { colour: "var(--jv-bad)", note: errorText(error) };
  const heat = 1 - Math.log(error) / Math.log(PALEST);
  return { heat: Math.min(Math.max(heat, LEAST_HEAT), 1), note: errorText(error) };
}

/**
 * `errors` are by node, and `results` by the names of the graph's results. A group shows the last
 * of its nodes that differs, which is nearest to what it hands on.
 */
export function errorPainter(
  errors: ReadonlyMap<number, RelativeError>,
  results: ReadonlyMap<string, RelativeError> = new Map(),
): Painter {
  const differs = (error: RelativeError | undefined) => error !== undefined && error !== 0;
  const painter: Painter = (ids, item) => {
    const error =
      item.kind === "result"
        ? results.get(item.title)
        : errors.get(ids.findLast((node) => differs(errors.get(node))) ?? -1);
    return differs(error) ? errorPaint(error as RelativeError) : null;
  };
  painter.paintsResults = true;
  return painter;
}
