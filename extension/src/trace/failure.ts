/** The banner of a run that raised: the error, the line that raised it, and the user's own. */
import { type Child, h } from "../base/dom";
import type { Frame, Graph } from "../graph/data";

const BLAME_MARKER = "<--- HERE";

/** In a run that failed, the last node with an error is the one that ended it. */
export function failurePoint(graph: Graph): number[] {
  const failed = [...graph.notes].findLast(([, note]) => note.error)?.[0];
  return failed === undefined ? [] : [failed];
}

/** An error's text in a box of a few lines, which opens at the line that it blames. */
export function errorText(text: string): HTMLElement {
  const at = text.indexOf(BLAME_MARKER);
  const box = h("div.jv-error-text.jv-message", { tabindex: 0 });
  if (at < 0) {
    box.append(text);
    return box;
  }
  const [start, end] = [text.lastIndexOf("\n", at) + 1, at + BLAME_MARKER.length];
  const blamed = h("b.jv-blamed", text.slice(start, end));
  box.append(text.slice(0, start), blamed, text.slice(end));
  const shown = new ResizeObserver(() => {
    if (!box.clientHeight) return;
    box.scrollTop = blamed.offsetTop + blamed.offsetHeight - box.clientHeight;
    shown.disconnect();
  });
  shown.observe(box);
  return box;
}

function line(graph: Graph, label: string, frame: Frame): Child {
  const [place, text] = [graph.placeOf(frame), graph.textOf(frame)];
  return [
    h("span", label),
    h("span", { title: place }, place.split("/").at(-1)),
    h("span.jv-mono.jv-clip", { title: text }, text),
  ];
}

/** Where a node ran: its innermost line, and above that the user's own if it is another. */
export function linesOf(graph: Graph, node: number | undefined): Child {
  const frames = graph.framesOf(node === undefined ? -1 : graph.stack[node]);
  const own = frames.find((frame) => graph.files[frame.file].own);
  return (
    frames.length > 0 &&
    h(
      "div.jv-where",
      own && line(graph, "Your line", own),
      own !== frames[0] && line(graph, "In a library", frames[0]),
    )
  );
}

/** `show` selects the node at fault. `lead` goes before the error. */
export function failureBanner(
  graph: Graph,
  error: string,
  show: (nodes: number[]) => void,
  lead = "",
): HTMLElement {
  const nodes = failurePoint(graph);
  const [headline, ...rest] = error.split("\n");
  return h(
    "div.jv-notice.jv-bad",
    { role: "alert" },
    h(
      "div.jv-pair",
      errorText(lead + headline),
      nodes.length > 0 && h("button.jv-link", { onclick: () => show(nodes) }, "Show"),
    ),
    rest.length > 0 && h("div.jv-mono", errorText(rest.join("\n").trim())),
    linesOf(graph, nodes[0]),
  );
}
