/** What is open before the user has chosen anything. */
import type { Item } from "./item";
import { layerOf } from "./layers";
import type { Outline } from "./outline";
import { hasSkips } from "./skips";

/** A group that holds this share of the program is a mere wrapper. */
const WRAPPER_SHARE = 0.6;
const MOST_BOXES = 60;
/** A model is opened level by level for as long as it has no more boxes than this. */
const MOST_BOXES_IN_DETAIL = 16;
/** A larger body that did not run stays folded, and leaves the room to the one that did. */
const MOST_IDLE_OPS = 8;

/** Whether it is a loop that has more to show than its box says. */
const hasBody = ({ role, repeats, firstPasses }: Item) =>
  role === "loop" && repeats > 2 && (firstPasses?.[0].length ?? 0) > 1;

function wrapperIn(group: Item, outline: Outline, least: number): Item | undefined {
  const children = outline.children(group).filter(({ role }) => role !== "backward");
  const isAlone = !group.parent && children.filter((child) => child.levels > 0).length === 1;
  return children.find((child) => {
    // A loop's body is the program. Its first pass is all that opens, so the search ends there.
    if (child.role === "loop")
      return outline.look.layers && child.length >= least && hasBody(child);
    if (child.kind !== "scope" || layerOf(outline, child) !== null) return false;
    if (outline.graph.flows.get(child.scope)?.runs === 0) return false;
    return child.length >= least || isAlone;
  });
}

/** The modules of modules that lie least deep. One of a numbered row stays closed, like the rest. */
function outermostModels(boxes: Item[], outline: Outline): Item[] {
  const { graph } = outline;
  const isInRow = ({ scope, parent }: Item) =>
    /\d$/.test(graph.describeScope(scope).name) &&
    !!parent?.parts.some(({ role }) => role === "blocks");
  const isModel = (box: Item) => box.kind === "scope" && box.levels > 1 && !isInRow(box);
  const models = boxes.filter((box) => isModel(box) && graph.flows.get(box.scope)?.runs !== 0);
  const depth = Math.min(...models.map((model) => model.lineage().length));
  return models.filter((model) => model.lineage().length === depth && !outline.isBackward(model));
}

export function openAtFirst(outline: Outline): Item[] {
  const { graph, root, order, look, running } = outline;
  const open = [root];
  let boxes = outline.children(root);
  const tryToOpen = (groups: Item[], most: number): boolean => {
    const after = boxes.flatMap((box) => (groups.includes(box) ? outline.children(box) : [box]));
    if (!groups.length || after.length > most) return false;
    open.push(...groups);
    boxes = after;
    return true;
  };
  const backward = boxes.reduce((sum, box) => sum + (box.role === "backward" ? box.length : 0), 0);
  const least = (order.length - backward) * WRAPPER_SHARE;
  for (let group = wrapperIn(root, outline, least); group && tryToOpen([group], MOST_BOXES);) {
    group = group.role === "loop" ? undefined : wrapperIn(group, outline, least);
  }
  // The bodies of loops and branches are the program, and most of all those that ran.
  const openBodies = (): boolean => {
    const closed = boxes.filter((box) => box.isGroup && graph.flows.has(box.scope));
    const used = closed.filter(({ scope }) => graph.flows.get(scope)?.runs !== 0);
    const small = closed.filter((box) => used.includes(box) || box.length <= MOST_IDLE_OPS);
    return tryToOpen(small, MOST_BOXES_IN_DETAIL) || tryToOpen(used, MOST_BOXES / 2);
  };
  while (graph.flows.size && openBodies());
  if (!look.layers || running) return open;
  for (let opened = true; opened;) {
    if (
      tryToOpen(
        boxes.filter((box) => hasSkips(outline, box)),
        MOST_BOXES,
      )
    )
      break;
    const branches = boxes.filter(({ role }) => role === "branches");
    const loops = boxes.filter((box) => hasBody(box) && !open.some(hasBody));
    opened =
      openBodies() ||
      tryToOpen(branches, MOST_BOXES / 2) ||
      tryToOpen(outermostModels(boxes, outline), MOST_BOXES_IN_DETAIL) ||
      tryToOpen(loops, MOST_BOXES_IN_DETAIL);
  }
  return open;
}
