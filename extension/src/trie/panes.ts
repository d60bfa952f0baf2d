/** What the side pane shows: the findings, a step, a fork's keys, or a run's ops. */
import { type Child, h } from "../base/dom";
import { plural } from "../base/format";
import { listing } from "../base/listing";
import type { Host } from "../base/view";
import {
  type Bar,
  childrenOf,
  type Finding,
  hitsOf,
  type Op,
  type Run,
  type Site,
  type TrieData,
} from "./data";
import { describe } from "./timeline";

const TOKENS = /([\w.+-]+)/;

export function source(site: Site | undefined, host: Host): Child {
  if (!site) return null;
  const name = `${site.title}:${site.line}`;
  const place = host.openSource
    ? h("button.jv-link", { onclick: () => host.openSource?.(site), title: "Go to source" }, name)
    : name;
  return [
    h("div.jv-heading", place),
    site.lines.length > 0 && listing(site.lines, { marked: [site.line] }),
  ];
}

/** A finding, with each clause on a line of its own, and quoted source as code. */
export function clauses(text: string): Child {
  // A semicolon parts clauses where an even number of backticks follows it.
  return text.split(/; (?=(?:[^`]*`[^`]*`)*[^`]*$)/).map((clause) =>
    h(
      "span.jv-trie-clause",
      clause.split("`").map((part, at) => (at % 2 ? h("span.jv-mono", part) : part)),
    ),
  );
}

export function findingsPane(data: TrieData, onPick: (finding: Finding) => void): Child {
  const { watch } = data;
  const guide = h(
    "p.jv-muted",
    "Each box is a straight run of ops, with each op's hits. Click a box for its ops, " +
      `or a fork to compare its branches.${watch ? " Click a step below to light its path." : ""}`,
  );
  if (!watch) return guide;
  const cards = watch.findings.map((finding) =>
    h(
      "button.jv-trie-finding",
      { onclick: () => onPick(finding) },
      h(
        "span.jv-trie-cause",
        h("span.jv-badge", { class: finding.node === null ? "jv-bad" : "jv-warn" }, finding.cause),
        h("span.jv-muted", finding.steps),
      ),
      h("span", clauses(finding.text)),
      finding.mend && h("span.jv-muted", finding.mend),
    ),
  );
  return [
    cards.length > 0 ? [h("div.jv-heading", "Why steps differ"), cards] : guide,
    watch.unlisted > 0 &&
      h("p.jv-muted", `${plural(watch.unlisted, "more cause")}: see divergences()`),
    watch.floats.length > 0 && [
      h("div.jv-heading", "Floats that change"),
      h("p.jv-muted", watch.floatAdvice),
      watch.floats.map((note) => h("p", note)),
    ],
  ];
}

export function stepPane(bar: Bar): Child {
  const known = bar.step ? "An earlier step ran exactly these ops." : "The first step is new.";
  return [
    h("div.jv-heading", describe(bar)),
    (bar.notes.length ? bar.notes : [known]).map((note) => h("p.jv-trie-note", clauses(note))),
    !bar.end && h("p.jv-muted", "Its path is not in the trie."),
  ];
}

/** `text` with the words marked that are not the same in all the `others`. */
function marked(text: string | undefined, others: (string | undefined)[]): Child {
  if (text === undefined) return h("span.jv-muted", "–");
  const rivals = others.map((other) => other?.split(TOKENS) ?? []);
  return text.split(TOKENS).map((word, at) => {
    const differs = word && rivals.some((words) => words[at] !== word);
    return differs && at % 2 ? h("mark", word) : word;
  });
}

export function forkPane(data: TrieData, run: Run, host: Host): Child {
  const branches = childrenOf(data, run);
  const keys = branches.map((branch) => new Map(branch.key));
  const sameOp = keys.every((key) => key.get("op") === keys[0].get("op"));
  const rows = [...new Set(keys.flatMap((key) => [...key.keys()]))].map((name) => {
    const texts = keys.map((key) => key.get(name));
    const differs = new Set(texts).size > 1;
    if (!differs && name.endsWith(" is")) return null; // the same wiring is not worth a row
    // Between different ops, the op is the difference.
    const isMarked = differs && (sameOp || name === "op");
    const cells = differs
      ? texts.map((text) => h("td", marked(text, isMarked ? texts : [])))
      : h("td.jv-muted", { colspan: texts.length }, texts[0]);
    return h("tr", { class: isMarked ? "jv-differs" : "" }, h("th", name), cells);
  });
  const sites = new Set(branches.flatMap((branch) => [branch.ops[0][3], branch.caller]));
  const scopes = [...new Set(branches.map((branch) => branch.scope))].filter(Boolean);
  const hidden = run.branches - branches.length;
  const heads = branches.map((branch) => h("th", plural(hitsOf(branch), "hit")));
  return [
    h("div.jv-heading", run.id ? `Fork after ${run.last[1]}` : "Fork at the start"),
    h("div.jv-trie-keys", h("table", h("thead", h("tr", h("th"), heads)), h("tbody", rows))),
    run.ends && h("p.jv-muted", "Some steps end here, and others go on."),
    hidden > 0 && h("p.jv-muted", `Not shown: ${hidden.toLocaleString("en")} more.`),
    scopes.length > 0 && h("p.jv-muted", `In ${scopes.join(", ")}`),
    [...sites].map((site) => source(data.sites[site ?? -1], host)),
  ];
}

/** An op with its own source, since those that were fetched later bring their own table. */
export type SitedOp = [op: Op, site: Site | undefined];

export interface RunOptions {
  selected: number | undefined;
  cursor: number;
  onPick(id: number): void;
  onMore?(): void;
}

export function runPane(run: Run, ops: SitedOp[], host: Host, options: RunOptions): Child {
  const rows = ops.flatMap(([[id, name, hits], site]) => {
    const isSelected = id === options.selected;
    const row = h(
      "tr",
      { class: isSelected ? "jv-selected" : "", onclick: () => options.onPick(id) },
      h("td.jv-muted", id === options.cursor ? "▸" : "", id),
      h("td.jv-mono", name),
      h("td", hits),
      h("td.jv-muted", site && `${site.title}:${site.line}`),
    );
    const detail = h(
      "tr.jv-trie-detail",
      h("td", { colspan: 4 }, isSelected && source(site, host)),
    );
    return isSelected && site ? [row, detail] : [row];
  });
  const heads = ["id", "op", "hits", "line"].map((name) => h("th", name));
  const rest = run.count - ops.length;
  const more = `${plural(rest, "more op")}`;
  return [
    h("div.jv-heading", `A run of ${plural(run.count, "op")}`),
    h("table.jv-table.jv-trie-ops", h("thead", h("tr", heads)), h("tbody", rows)),
    rest > 0 &&
      h("p", options.onMore ? h("button.jv-link", { onclick: options.onMore }, more) : more),
  ];
}
