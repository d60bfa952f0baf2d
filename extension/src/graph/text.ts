/** How wide text is: as the page measures it, or where there is no page, as Helvetica sets it. */

/** Helvetica's letters by their width, in hundredths of the size. Any other is taken as wide. */
const HELVETICA: [width: number, letters: string][] = [
  [23, "ijl'"],
  [28, " !,./:;I[]\\ft·|"],
  [34, '()-r`{}"*'],
  [50, "Jcksvxyz^"],
  [56, "#$0123456789?L_abdeghnopqu–"],
  [61, "+<=>~FTZ×"],
  [68, "&ABEKPSVXY"],
  [78, "CDGHNOQRUw"],
  [85, "Mm"],
];
const LETTER_WIDTHS = new Map(
  HELVETICA.flatMap(([width, letters]) => [...letters].map((letter) => [letter, width] as const)),
);
const BOLD_STRETCH = 1.09;

function estimate(text: string, font: string): number {
  const hundredths = [...text].reduce((sum, letter) => sum + (LETTER_WIDTHS.get(letter) ?? 100), 0);
  const size = Number(/(\d+)px/.exec(font)?.[1]);
  return (hundredths / 100) * size * (font.startsWith("600") ? BOLD_STRETCH : 1);
}

const widths = new Map<string, number>();
let ruler: { context: CanvasRenderingContext2D | null; family: string } | undefined;

function findRuler() {
  if (typeof document === "undefined") {
    return { context: null, family: "Helvetica, Arial, 'Liberation Sans', sans-serif" };
  }
  const family = getComputedStyle(document.body).getPropertyValue("--jp-ui-font-family");
  const context = document.createElement("canvas").getContext("2d");
  return { context, family: family || "system-ui, sans-serif" };
}

/** The font that `textWidth` measures. */
export const fontFamily = () => (ruler ??= findRuler()).family;

export function textWidth(text: string, font = "11px"): number {
  const { context, family } = (ruler ??= findRuler());
  const key = `${font} ${text}`;
  let width = widths.get(key);
  if (width === undefined) {
    if (context) context.font = `${font} ${family}`;
    width = Math.ceil(context ? context.measureText(text).width : estimate(text, font));
    if (widths.size > 20_000) widths.clear();
    widths.set(key, width);
  }
  return width;
}
