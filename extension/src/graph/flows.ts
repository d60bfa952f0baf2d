/** Loops and branches. Each is a scope around its bodies, and its own op comes last in it. */
import { formatInteger, plural, shorten } from "../base/format";
import type { Graph } from "./data";
import type { Item } from "./item";

const LONGEST_CARRIED = 24;

/** How often the body with this scope ran, in words; "" if that is not known or says nothing. */
export function runsText(graph: Graph, scope: number): string {
  const { role, runs } = graph.flows.get(scope) ?? {};
  if (runs === undefined) return "";
  if (role === "loop") return plural(runs, "round");
  if (!runs) return "not taken";
  return role === "branch" ? `taken${runs > 1 ? ` ×${formatInteger(runs)}` : ""}` : "";
}

/** The scopes of the loops, branches and bodies around a scope, itself included. */
const flowsAround = (graph: Graph, scope: number) =>
  graph.flows.size ? graph.lineageOf(scope).filter((outer) => graph.flows.has(outer)) : [];

/** How often a node ran. Where that is not known, each body counts once. */
export function runsOf(graph: Graph, node: number): number {
  let around = flowsAround(graph, graph.scope[node]);
  if (graph.notes.get(node)?.joins) around = around.slice(0, -1);
  return around.map((scope) => graph.flows.get(scope)?.runs).findLast((n) => n !== undefined) ?? 1;
}

export function isInBody(graph: Graph, node: number): boolean {
  const around = flowsAround(graph, graph.scope[node]);
  return around.length > (graph.notes.get(node)?.joins ? 1 : 0);
}

/** Whether all of an item lies in a body that the run never entered. */
export function isIdle(graph: Graph, item: Item, first: number): boolean {
  if (!graph.flows.size || item.kind === "result" || !item.parent) return false;
  if (!item.isGroup) return !runsOf(graph, first);
  return item.lineage().some(({ scope }) => {
    const flow = graph.flows.get(scope);
    return flow?.runs === 0 && !(flow.isFrame && scope === item.scope);
  });
}

/** What an input of a body is, for its box. */
export function portText(graph: Graph, node: number): string {
  const { name } = graph.callOf(node);
  if (name === "row") return "next slice";
  return name === "given" ? "" : name;
}

/** The names of what one round of this loop hands to the next, or null. */
export function carriedIn(graph: Graph, nodes: number[], scope: number): string | null {
  const isOwn = (node: number) =>
    graph.callOf(node).op === "flow.carried" &&
    flowsAround(graph, graph.scope[node]).findLast((at) => graph.flows.get(at)?.isFrame) === scope;
  const names = new Set(nodes.filter(isOwn).map((node) => graph.titleOf(node)));
  return names.size ? shorten([...names].join(", "), LONGEST_CARRIED) : null;
}
