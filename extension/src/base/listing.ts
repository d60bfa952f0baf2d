/** Python source, with line numbers and marks. */
import { addStyle, type Child, h, scrollWithin } from "./dom";
import css from "./listing.css";

const KEYWORDS =
  "and as assert async await break class continue def del elif else except finally for from " +
  "global if import in is lambda nonlocal not or pass raise return try while with yield";
const TOKENS = new RegExp(
  `(#.*)|("[^"]*"|'[^']*')|\\b(${KEYWORDS.replaceAll(" ", "|")})\\b|` +
    "\\b(\\d[\\d_.]*(?:e-?\\d+)?|True|False|None)\\b",
  "g",
);
const TOKEN_CLASSES = ["jv-comment", "jv-string", "jv-keyword", "jv-number"];

function coloured(text: string): Child[] {
  const parts: Child[] = [];
  let end = 0;
  for (const match of text.matchAll(TOKENS)) {
    const kind = TOKEN_CLASSES[match.slice(1).findIndex(Boolean)];
    parts.push(text.slice(end, match.index), h("span", { class: kind }, match[0]));
    end = match.index + match[0].length;
  }
  return [...parts, text.slice(end)];
}

export interface ListingOptions {
  /** The lines to mark. The first is scrolled to once the listing is on the page. */
  marked: number[];
  /** The lines that `onPick` is called for. */
  pickable?: { has(line: number): boolean };
  onPick?(line: number): void;
}

/** `lines` are numbers and texts, in order. Gaps show as such, and common indentation goes. */
export function listing(lines: [number, string][], options: ListingOptions): HTMLElement {
  addStyle(css);
  const indents = lines.map(([, text]) => text.search(/\S/)).filter((indent) => indent >= 0);
  const indent = indents.reduce((least, next) => Math.min(least, next), Infinity);
  const marked = new Set(options.marked);
  const rows = lines.map(([line, text], index) => {
    const row = h(
      "div.jv-line",
      { "data-line": line },
      h("span.jv-line-number", line),
      // Half the indentation, and a hanging one for wrapped lines, suit a narrow pane.
      h(
        "code",
        { style: `--jv-indent: ${Math.max(text.search(/\S/) - indent, 0) / 2}ch` },
        coloured(text.trimStart()),
      ),
    );
    row.classList.toggle("jv-marked", marked.has(line));
    row.classList.toggle("jv-after-gap", index > 0 && lines[index - 1][0] !== line - 1);
    if (options.pickable?.has(line)) {
      row.classList.add("jv-pickable");
      // Dragging over the text to copy it is no pick.
      row.onclick = () => getSelection()?.type !== "Range" && options.onPick?.(line);
    }
    return row;
  });
  const element = h("div.jv-listing", rows);
  const first = rows[lines.findIndex(([line]) => line === options.marked[0])];
  const shown = new ResizeObserver(() => {
    if (!element.clientHeight) return;
    scrollWithin(element, first, true);
    shown.disconnect();
  });
  if (first) shown.observe(element);
  return element;
}

/** Goes beside a library's listing: the user's own line, which led there. */
export function yourLine(place: string, text: string, onclick: () => void): HTMLElement {
  addStyle(css);
  const label = h("span.jv-muted.jv-clip", `Your line, ${place}`);
  return h("button.jv-your-line", { onclick, title: text }, label, h("span.jv-mono.jv-clip", text));
}
