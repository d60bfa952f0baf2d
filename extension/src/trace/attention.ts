/** Attention weights, fetched from the kernel: a small map for each head, and one enlarged. */
import { fill, focusAround, h } from "../base/dom";
import { formatNumber, plural } from "../base/format";
import type { Host } from "../base/view";
import { AskingSection } from "./asking";
import { stepper } from "./slice";

/** Null where a weight is not finite. */
type Plane = (number | null)[][];

/** What `TraceFeed.on_attention` sends. */
interface Weights {
  shape: [batches: number, heads: number, queries: number, keys: number];
  /** Without an axis for the batch and one for the heads, nothing says which the first is. */
  hasHeads: boolean;
  heads: Plane[];
  chosen: Plane;
  caveat: string;
}

const INK = [242, 122, 47];
const NOT_FINITE = [220, 20, 120, 255];

const largestIn = (plane: Plane) =>
  plane.flat().reduce<number>((most, cell) => Math.max(most, cell ?? 0), 0);

/** Zero is transparent, so the map suits both themes. */
function map(plane: Plane): HTMLCanvasElement {
  const [height, width] = [plane.length, plane[0].length];
  const canvas = h("canvas.jv-weights", { width, height });
  const largest = largestIn(plane) || 1;
  const pixels = plane
    .flat()
    .flatMap((cell) => (cell === null ? NOT_FINITE : [...INK, 255 * Math.sqrt(cell / largest)]));
  canvas.getContext("2d")?.putImageData(new ImageData(new Uint8ClampedArray(pixels), width), 0, 0);
  canvas.style.aspectRatio = String(Math.min(Math.max(width / height, 1), 4));
  return canvas;
}

export class AttentionSection extends AskingSection<{ batch: number; head: number }, Weights> {
  protected query = { batch: 0, head: 0 };

  constructor(host: Host, node: number, costly: boolean) {
    const element = h("div.jv-attention", { tabindex: -1 });
    super(element, host, { request: "attention", node }, costly ? "Compute the weights" : null);
  }

  protected show(weights: Weights): void {
    const [batches, heads, queries, keys] = weights.shape;
    const noun = weights.hasHeads ? "Head" : "Matrix";
    const thumbnails = weights.heads.map((plane, head) =>
      h(
        "button",
        { "aria-label": `${noun} ${head}`, "aria-pressed": String(head === this.query.head) },
        { onclick: () => this.fetch({ head }) },
        map(plane),
        h("span.jv-small", head),
      ),
    );
    const active = focusAround(this.element);
    const focused = this.element.contains(active) && active?.ariaLabel;
    const sizes = `${plural(queries, "query", "queries")} × ${plural(keys, "key")}`;
    const pick = (label: string, name: "batch" | "head", length: number) =>
      h(
        "span",
        `${label} `,
        stepper(label, this.query[name], length, (to) => this.fetch({ [name]: to })),
      );
    fill(
      this.element,
      weights.caveat && h("div.jv-notice.jv-warn", weights.caveat),
      h(
        "div.jv-pair.jv-muted",
        h("span", heads > 1 ? `${noun} ${this.query.head} · ${sizes}` : sizes),
        batches > 1 && pick("Batch", "batch", batches),
      ),
      h("div.jv-heads", this.enlarged(weights), heads > 1 && h("div.jv-thumbnails", thumbnails)),
      heads > thumbnails.length && pick(noun, "head", heads),
    );
    if (!focused) return;
    // Without the focus, keys would go to the notebook.
    const controls = [...this.element.querySelectorAll<HTMLElement>("[aria-label]")];
    const same = controls.find((control) => control.ariaLabel === focused);
    (same ?? this.element).focus({ preventScroll: true });
  }

  private enlarged({ shape: [, , queries, keys], chosen }: Weights): HTMLElement {
    const canvas = map(chosen);
    // Each map has a scale of its own.
    const legend = `Queries run down, and keys across. Full colour is ${formatNumber(largestIn(chosen), 2)}.`;
    const readout = h("div.jv-muted.jv-small.jv-readout", legend);
    /** The cell under the pointer, and the positions that it covers. */
    const at = (share: number, cells: number, length: number) => {
      const cell = Math.min(Math.max(Math.floor(share * cells), 0), cells - 1);
      const [first, end] = [cell, cell + 1].map((edge) => Math.floor((edge * length) / cells));
      return { cell, text: end - first > 1 ? `${first}–${end - 1}` : String(first) };
    };
    canvas.role = "img";
    canvas.ariaLabel = "Attention weights";
    canvas.onpointerleave = () => fill(readout, legend);
    canvas.onpointermove = ({ offsetX, offsetY }) => {
      const row = at(offsetY / canvas.clientHeight, canvas.height, queries);
      const column = at(offsetX / canvas.clientWidth, canvas.width, keys);
      const weight = formatNumber(chosen[row.cell][column.cell] ?? NaN, 3);
      const bound = canvas.height < queries || canvas.width < keys ? "up to " : "";
      fill(readout, `Query ${row.text}, key ${column.text}: ${bound}${weight}`);
    };
    return h("div", canvas, readout);
  }
}
