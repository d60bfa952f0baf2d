/** Under a graph: the selected node, and the source lines of all that is selected. */
import { type Child, h } from "../base/dom";
import { listing } from "../base/listing";
import type { Host } from "../base/view";
import { type Frame, type Graph, typeText } from "../graph/data";

/** Lines around a lone marked line. */
const [BEFORE, AFTER] = [2, 1];
const MOST_LINES = 60;

/** `main` is the node to name, with the index of its output. */
export function sourceLines(
  graph: Graph,
  [main, output]: [node: number, output: number],
  ids: number[],
  host: Host,
): Child {
  const type = graph.types[graph.callOf(main).outputs[output]];
  const ops = ids.filter((node) => !graph.weights.has(node));
  const frames = [main, ...ops].flatMap((node) => graph.frames[graph.stack[node]] ?? []);
  // A library's line says little without the user's that led to it.
  const own = graph.framesOf(graph.stack[main]).find(({ file }) => graph.files[file].own);
  const byFile = new Map<number, Set<number>>();
  for (const { file, line } of own ? [...frames, own] : frames) {
    byFile.set(file, (byFile.get(file) ?? new Set()).add(line));
  }
  const listings = [...byFile].map(([file, lines], index) => {
    const marked = [...lines].slice(0, MOST_LINES).sort((a, b) => a - b);
    const [before, after] = byFile.size === 1 && marked.length === 1 ? [BEFORE, AFTER] : [0, 0];
    const shown = [...graph.files[file].lines]
      .filter(([line]) => marked.some((mark) => mark - before <= line && line <= mark + after))
      .sort(([a], [b]) => a - b);
    return [
      index > 0 && h("div.jv-other-file", placeLink(graph, { file, line: marked[0] }, host)),
      shown.length > 0 && listing(shown, { marked }),
    ];
  });
  return [
    h(
      "div.jv-pair",
      h("span.jv-clip", h("b", graph.titleOf(main)), " ", type && typeText(type)),
      frames.length > 0 && placeLink(graph, frames[0], host),
    ),
    h("div.jv-listings", frames.length ? listings : h("span.jv-muted", "It has no source line.")),
  ];
}

function placeLink(graph: Graph, { file, line }: Pick<Frame, "file" | "line">, host: Host): Child {
  const { path, title } = graph.files[file];
  const text = `${title.split("/").at(-1)}:${line}`;
  if (!host.openSource) return h("span.jv-muted.jv-clip", { title: path }, text);
  const onclick = () => host.openSource?.({ path, title, line });
  return h("button.jv-link.jv-clip", { onclick, title: "Go to source" }, text);
}
