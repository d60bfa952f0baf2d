/** Numbers as people read them. */

function scaled(value: number, step: number, units: string[]): string {
  let unit = 0;
  while (value >= 999.5 && unit < units.length - 1) {
    value /= step;
    unit += 1;
  }
  return `${Number(value.toPrecision(3))}${units[unit]}`;
}

export function formatTime(microseconds: number): string {
  return scaled(microseconds, 1000, [" µs", " ms", " s"]);
}

export function formatBytes(bytes: number): string {
  return scaled(bytes, 1000, [" B", " kB", " MB", " GB", " TB"]);
}

/** `124M` */
export function formatCount(count: number): string {
  return scaled(count, 1000, ["", "k", "M", "G", "T", "P"]);
}

/** `1,204`. The engine that draws pictures for Python has no locales. */
export const formatInteger = (count: number) => String(count).replace(/\B(?=(\d{3})+$)/g, ",");

/** `1,204 ops` */
export function plural(count: number, noun: string, nouns = `${noun}s`): string {
  return `${formatInteger(count)} ${count === 1 ? noun : nouns}`;
}

export function formatNumber(value: number, digits = 4): string {
  if (!Number.isFinite(value)) return String(value).replace("Infinity", "inf");
  const size = Math.abs(value);
  if (Number.isInteger(value) && size < 1e7) return String(value);
  const rounded = Number(value.toPrecision(digits));
  return size >= 1e5 || size < 1e-3 ? rounded.toExponential().replace("+", "") : String(rounded);
}

/** `text`, cut to at most `longest` letters. */
export function shorten(text: string, longest: number): string {
  const letters = [...text];
  return letters.length <= longest ? text : `${letters.slice(0, longest - 1).join("")}…`;
}
