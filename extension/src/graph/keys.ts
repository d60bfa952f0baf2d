/** The graph's keyboard. */
import type { GraphPane } from "./pane";
import type { Shape } from "./scene";

export const KEY_HELP = [
  ["Drag, scroll", "Pan"],
  ["Ctrl+scroll, + −", "Zoom"],
  ["F", "Fit"],
  ["↑ ↓", "Follow a wire"],
  ["← →", "Previous and next, as they ran"],
  ["Enter, double click", "Open or fold"],
  ["Shift+Enter", "Open all inside"],
  ["Backspace", "Select the scope around"],
  ["0", "Back to the overview"],
  ["Esc", "Select nothing"],
  ["/", "Search"],
];

const PAN_STEP = 80;
const DIRECTIONS: Record<string, [number, number]> = {
  ArrowUp: [0, -1],
  ArrowDown: [0, 1],
  ArrowLeft: [-1, 0],
  ArrowRight: [1, 0],
};

function neighbour(pane: GraphPane, [across, down]: [number, number]): Shape | undefined {
  const { boxes, edges, shapes } = pane.scene;
  const here = pane.current && shapes.get(pane.current.key);
  if (!here) return boxes.find((box) => pane.camera.shows(box)) ?? boxes[0];
  const { start, end } = here.item;
  if (here.inside && across + down > 0) return boxes.find((box) => box.item.start >= start);
  const wired = edges.flatMap(({ from, to }) => {
    if (down > 0 && from === here) return [to];
    return down < 0 && to === here ? [from] : [];
  });
  const distance = (box: Shape) => Math.abs(box.y - here.y) + Math.abs(box.x - here.x) / 4;
  const next =
    across + down > 0
      ? boxes.find((box) => box.item.start >= end)
      : boxes.findLast((box) => box.item.end <= start);
  return wired.sort((a, b) => distance(a) - distance(b))[0] ?? next;
}

/** Returns whether the key meant something. */
export function handleKey(pane: GraphPane, event: KeyboardEvent): boolean {
  if (event.ctrlKey || event.metaKey || event.altKey) return false;
  const { current, camera } = pane;
  const direction = DIRECTIONS[event.key];
  if (direction && event.shiftKey) {
    camera.panBy(-direction[0] * PAN_STEP, -direction[1] * PAN_STEP);
  } else if (direction) {
    const next = neighbour(pane, direction);
    if (next) pane.choose(next.item);
  } else if (event.key === "Enter" && current?.isGroup) {
    pane.toggle(current, event.shiftKey);
  } else if (event.key === "Backspace") {
    pane.choose(current?.parent?.parent ? current.parent : null);
  } else if (event.key === "Escape" && pane.selection.length) {
    pane.choose(null);
  } else if (event.key === "+" || event.key === "=") {
    camera.zoomBy(1.25);
  } else if (event.key === "-") {
    camera.zoomBy(0.8);
  } else if (event.key === "f" || event.key === "F") {
    pane.fit();
  } else if (event.key === "0") {
    pane.showOverview();
  } else {
    return false;
  }
  return true;
}
