/** "Zero this": what changes downstream of a value, as colour on the graph and in words. */
import { type Child, fill, h } from "../base/dom";
import { plural } from "../base/format";
import { LastRequest } from "../base/last-request";
import type { Host } from "../base/view";
import { errorPainter, errorText, type RelativeError } from "../graph/error-paint";
import type { GraphPane, Painter } from "../graph/pane";
import { nodeLink } from "./parts";

/** What `TraceFeed.on_zero` sends. */
interface Zeroed {
  name: string;
  node: number;
  errors: [node: number, error: RelativeError][];
  results: [name: string, error: RelativeError][];
  refusal: string;
  skipsBackward: boolean;
  python: string;
}

const COPIED_MS = 1500;
const MEANING = "A change is the L2 norm of the difference, relative to that of the value.";

const size = (error: RelativeError) => error ?? Infinity;

function resultText([name, error]: Zeroed["results"][number]): Child {
  const change = error === null ? "gains or loses" : error ? "moves by" : "is unchanged";
  return [h("b", name || "result"), ` ${change}`, error !== 0 && [" ", h("b", errorText(error))]];
}

/** A banner above the graph. It stays while the user selects other nodes, until it is cleared. */
export class Zeroing {
  readonly element = h("div.jv-zeroing", { role: "status", hidden: true });
  painter: Painter | null = null;
  /** The node whose value is zeroed. */
  node: number | null = null;
  private requests: LastRequest;

  constructor(
    private pane: GraphPane,
    host: Host,
    private onChange: () => void,
  ) {
    this.requests = new LastRequest(host);
  }

  /** Zeroes the value of `scope` if it is one, and else that of `node`. */
  start(node: number, scope = -1): Promise<void> {
    this.clear();
    this.show(h("span.jv-muted", "Running with and without it…"));
    return this.requests.send<Zeroed>(
      "zero",
      { node, scope: scope > 0 ? scope : null },
      (zeroed) => this.report(zeroed),
      (message) => this.show(h("span.jv-refusal", message)),
    );
  }

  clear(): void {
    this.requests.cancel();
    this.element.hidden = true;
    this.painter = this.node = null;
    this.onChange();
  }

  private show(words: Child, ...more: Child[]): void {
    const clear = h("button.jv-button", { onclick: () => this.clear() }, "Clear");
    fill(this.element, h("div.jv-zeroing-row", h("div", words), clear), more);
    this.element.hidden = false;
  }

  private report(zeroed: Zeroed): void {
    const { name, node, errors, results, refusal } = zeroed;
    const subject = ["With ", nodeLink(this.pane, node, name), " zeroed"];
    const outcome = refusal
      ? [", the run stops early: ", h("span.jv-refusal", refusal), h("br")]
      : [results.map((result) => [", ", resultText(result)]), ". "];
    this.show(
      [
        subject,
        outcome,
        h(
          "span.jv-muted",
          { title: MEANING },
          this.spread(zeroed),
          zeroed.skipsBackward && " The backward pass is left out.",
        ),
      ],
      !refusal && this.python(zeroed.python),
    );
    this.node = node;
    this.painter = errorPainter(new Map(errors), new Map(results));
    this.onChange();
    this.pane.centreOn(errors.find(([, error]) => error !== 0)?.[0] ?? node);
  }

  private spread({ errors, refusal }: Zeroed): Child {
    const changed = errors.filter(([, error]) => error !== 0);
    if (!changed.length) return !refusal && "No later value changes.";
    const [node, error] = changed.reduce((a, b) => (size(b[1]) > size(a[1]) ? b : a));
    const { graph } = this.pane;
    const { path } = graph.describeScope(graph.scope[node]);
    return [
      `${plural(changed.length, "later value changes", "later values change")}, most of all `,
      nodeLink(this.pane, node),
      `${path && ` in ${path}`} (${errorText(error)}).`,
    ];
  }

  private python(text: string): HTMLElement {
    const code = h("code.jv-mono", { "aria-label": "Python" }, text);
    // The text stays selected, for pages that may not write to the clipboard.
    const onclick = async () => {
      getSelection()?.selectAllChildren(code);
      await navigator.clipboard.writeText(text);
      fill(copy, "Copied");
      setTimeout(() => fill(copy, "Copy"), COPIED_MS);
    };
    const copy = h("button.jv-button", { onclick }, "Copy");
    return h("div.jv-zeroing-row", code, copy);
  }
}
