/** A plane of an array as a heat map or a table, and the controls that pick it. */
import { type Child, h } from "../base/dom";

export interface Slice {
  rows: number;
  columns: number;
  /** Null where a block is not finite. */
  heat: (number | null)[][];
  row: number;
  column: number;
  table: string[][];
}

/** The plane of two `axes`, with the others at `index`, and the corner of the table's page. */
export interface SliceQuery {
  axes: [rows: number, columns: number] | null;
  index: number[];
  row: number;
  column: number;
}

type Ask = (change: Partial<SliceQuery>) => void;

const WRAPPED_WIDTH = 4;
const NEGATIVE = [61, 123, 224];
const POSITIVE = [242, 122, 47];
const NOT_FINITE = [220, 20, 120, 255];

/** The largest finite magnitude in a slice's map. */
export function peakOf({ heat }: Slice): number {
  return heat.flat().reduce<number>((most, cell) => Math.max(most, Math.abs(cell ?? 0)), 0);
}

/** `largest` is the magnitude that gets the full colour. */
export function heatMap(
  slice: Slice,
  onPick: (row: number, column: number) => void,
  largest = peakOf(slice) || 1,
) {
  const { heat, rows, columns } = slice;
  const [height, width] = [heat.length, heat[0].length];
  const canvas = h("canvas.jv-heat", { width, height, role: "img", "aria-label": "Heat map" });
  const cells = heat.flat();
  // Zero is transparent, so the map suits both themes.
  const pixels = cells.flatMap((cell) =>
    cell === null
      ? NOT_FINITE
      : [...(cell < 0 ? NEGATIVE : POSITIVE), 255 * (Math.abs(cell) / largest) ** 0.7],
  );
  canvas.getContext("2d")?.putImageData(new ImageData(new Uint8ClampedArray(pixels), width), 0, 0);
  canvas.style.aspectRatio = String(Math.min(Math.max(columns / rows, 1.6), rows > 1 ? 4 : 12));
  canvas.title = "Blue is negative, orange positive, magenta not finite. Click to see the numbers.";
  canvas.onclick = ({ offsetX, offsetY }) => {
    const row = Math.floor((offsetY / canvas.clientHeight) * rows);
    onPick(row, Math.floor((offsetX / canvas.clientWidth) * columns));
  };
  return canvas;
}

/** A single row is wrapped, with each line under the index at which it starts. */
export function table({ table: page, rows, row, column }: Slice): HTMLElement {
  const cell = (text: string) => h("td", { class: /nan|inf/.test(text) ? "jv-alarm" : "" }, text);
  const line = (name: Child, texts: string[]) => h("tr", h("th", name), texts.map(cell));
  const [first] = page;
  const heads = (name: (offset: number) => Child, count: number) =>
    h(
      "tr",
      h("th"),
      first.slice(0, count).map((_, offset) => h("th", name(offset))),
    );
  const lines =
    rows > 1
      ? [
          heads((offset) => column + offset, first.length),
          page.map((texts, offset) => line(row + offset, texts)),
        ]
      : [
          heads((offset) => `+${offset}`, WRAPPED_WIDTH),
          first.map(
            (_, at) =>
              at % WRAPPED_WIDTH === 0 && line(column + at, first.slice(at, at + WRAPPED_WIDTH)),
          ),
        ];
  return h("div.jv-page", h("table.jv-numbers", lines));
}

export function stepper(label: string, at: number, length: number, go: (to: number) => void) {
  const input = h("input.jv-field.jv-index", { type: "number", min: 0, max: length - 1 });
  input.value = String(at);
  input.ariaLabel = label;
  input.title = `${label}, from 0 to ${length - 1}`;
  input.oninput = () => {
    if (input.value) go(Math.min(Math.max(Math.trunc(+input.value), 0), length - 1));
  };
  return input;
}

/** Moves the table's page along each side that is longer than it. */
export function pager(slice: Slice, ask: Ask): Child {
  const side = (name: "row" | "column", shown: number, length: number) => {
    const go = (to: number) => ask({ row: slice.row, column: slice.column, [name]: to });
    const turn = (label: string, sign: string, to: number, disabled: boolean) =>
      h(
        "button.jv-button",
        { "aria-label": `${label} ${name}s`, disabled, onclick: () => go(to) },
        sign,
      );
    const at = slice[name];
    return (
      shown < length &&
      h(
        "div.jv-pager",
        h("span.jv-muted", name === "row" ? "Rows" : "Columns"),
        turn("Previous", "‹", Math.max(at - shown, 0), at === 0),
        stepper(`First ${name}`, at, length, go),
        turn("Next", "›", at + shown, at + shown >= length),
        h("span.jv-muted", `of ${length.toLocaleString("en")}`),
      )
    );
  };
  return [
    side("row", slice.table.length, slice.rows),
    side("column", slice.table[0].length, slice.columns),
  ];
}

function axesOf(shape: number[], { axes }: SliceQuery): [number, number] {
  return axes ?? [shape.length - 2, shape.length - 1];
}

/** The slice as it would be indexed, `[0, 3, :, :]`, with a field for each number. */
export function indexFields(shape: number[], query: SliceQuery, ask: Ask): HTMLElement {
  const index = shape.map((_, axis) => query.index[axis] ?? 0);
  const fields = shape.map((length, axis) => {
    const go = (to: number) => ask({ index: index.map((at, other) => (other === axis ? to : at)) });
    const fixed = length > 1 ? stepper(`Axis ${axis}`, index[axis], length, go) : "0";
    return [axis > 0 && ", ", axesOf(shape, query).includes(axis) ? ":" : fixed];
  });
  return h("span.jv-mono", "[", fields, "]");
}

/** Which axes run down and across. Taking the other side's axis swaps the two. */
export function axisMenus(shape: number[], query: SliceQuery, ask: Ask): Child {
  const axes = axesOf(shape, query);
  const menu = (label: string, side: number) => {
    const options = shape.map((length, axis) => h("option", `axis ${axis} (${length})`));
    const select = h("select.jv-field", { "aria-label": label }, options);
    select.selectedIndex = axes[side];
    select.onchange = () => {
      const chosen = select.selectedIndex;
      const other = axes[1 - side] === chosen ? axes[side] : axes[1 - side];
      ask({ axes: side ? [other, chosen] : [chosen, other], row: 0, column: 0 });
    };
    return [h("span.jv-muted", label), select];
  };
  return shape.length > 2 && h("div.jv-pager", menu("Down", 0), menu("Across", 1));
}
