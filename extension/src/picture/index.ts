/** What Python calls to draw a graph with no browser. It folds and lays out as the view does. */
import { Graph, type GraphUpdate } from "../graph/data";
import { Folds } from "../graph/folds";
import { layerOf } from "../graph/layers";
import { type Look, Outline } from "../graph/outline";
import { buildScene, type Scene } from "../graph/scene";
import { svgOf } from "./svg";

interface Request {
  graph: GraphUpdate;
  look: Look;
  /** The ids of scopes. */
  open: number[];
}

/** For each scope, the first node in it that has a box. */
function firstNodes({ graph, order, hidden }: Outline): Map<number, number> {
  const first = new Map<number, number>();
  for (const node of order) {
    if (hidden[node] || graph.callOf(node).kind === "input") continue;
    for (let at = graph.scope[node]; at > 0 && !first.has(at); at = graph.scopeParent[at]) {
      first.set(at, node);
    }
  }
  return first;
}

function sceneOf(request: Request): Scene {
  const graph = new Graph();
  graph.append(request.graph);
  const outline = new Outline(graph, null, false, request.look);
  const folds = new Folds();
  folds.settle(outline, false, null);
  const first = request.open.length ? firstNodes(outline) : undefined;
  for (const scope of request.open) {
    const lineage = outline.itemOf(first?.get(scope) ?? -1)?.lineage();
    const item = lineage?.find((outer) => outer.scope === scope);
    if (!item) continue;
    folds.expose(outline, item);
    if (layerOf(outline, item) === null) folds.set(outline, item, true);
  }
  return buildScene(outline, (item) => folds.isOpen(item));
}

// JSON both ways: the binding cannot hand over a long string that was made by concatenation.
const draw = (json: string) => JSON.stringify(svgOf(sceneOf(JSON.parse(json))));
Object.assign(globalThis, { draw });
