/** Once a view is clicked, keys are its own: none may run a cell, or restart the kernel. */
import { focusAround } from "./dom";

const FOCUSABLE = "button, input, select, summary, a[href], [tabindex]";

/** An element and its ancestors in the view, outermost first, each with its place in its parent. */
type Trail = { element: Element; index: number }[];

export function keepKeys(root: HTMLElement): void {
  // The notebook's keys are bound to `:focus`, so a mark on an ancestor would come too late.
  root.addEventListener("focusin", ({ target }) => {
    (target as Element).setAttribute("data-lm-suppress-shortcuts", "true");
  });
  // Or a click on plain text would give the focus to the cell around the view.
  root.tabIndex = -1;
  root.addEventListener("keydown", passToApplication);
  keepFocus(root);
  // A click on its cell's prompt moves no focus in JupyterLab, if the cell already holds that.
  const leave = (event: Event) => {
    const around = (event.composedPath()[0] as Element).closest<HTMLElement>("[tabindex]");
    if (!root.matches(":focus-within") || around === root) return;
    if (around?.contains(root)) around.focus({ preventScroll: true });
  };
  root.addEventListener("focusin", () => document.addEventListener("pointerdown", leave, true));
  root.addEventListener("focusout", () => document.removeEventListener("pointerdown", leave, true));
}

/** Sent from the page's body, a key can save or open the palette, but meets no cell's command. */
function passToApplication(event: KeyboardEvent): void {
  // Other hosts hear the key itself, and would act on it twice.
  if (!("jpThemeName" in document.body.dataset)) return;
  if (event.defaultPrevented || !(event.ctrlKey || event.metaKey)) return;
  if (!document.body.dispatchEvent(new KeyboardEvent(event.type, event))) event.preventDefault();
}

/** A redraw may remove, hide or disable the element that has the focus. Another then takes it. */
function keepFocus(root: HTMLElement): void {
  let trail: Trail = [];
  /** It holds the focus until the user's own choice is back, as a button is after its work. */
  let heir: HTMLElement | null = null;
  const restore = () => {
    const chosen = trail.at(-1)?.element;
    const active = focusAround(root);
    if (!chosen || ![document.body, chosen, heir].includes(active)) return;
    const held = heir ?? chosen;
    if (active === document.body && held.isConnected && isUsable(held)) return; // the user left
    const next = heirOf(trail, root);
    if (next !== active) (heir = next).focus({ preventScroll: true });
  };
  const changes = new MutationObserver(restore);
  root.addEventListener("focusin", ({ target }) => {
    if (target === heir) return;
    [trail, heir] = [trailOf(target as Element, root), null];
    changes.observe(root, {
      subtree: true,
      childList: true,
      attributeFilter: ["disabled", "hidden"],
    });
  });
  // Where a press redraws the very element that it landed on, Firefox gives the focus to nothing.
  root.addEventListener("mousedown", (event) => {
    if ((event.target as Element).isConnected) return;
    event.preventDefault();
    const around = event.composedPath() as HTMLElement[];
    around.find((at) => at.isConnected && at.matches(FOCUSABLE))?.focus({ preventScroll: true });
  });
  root.addEventListener("focusout", () => {
    // Whether the user left, or the element did, shows only once the redraw is over.
    setTimeout(() => {
      restore();
      if (root.contains(focusAround(root))) return;
      [trail, heir] = [[], null];
      changes.disconnect();
    });
  });
}

const isUsable = (element: Element) => !element.matches(":disabled") && element.checkVisibility();

function trailOf(target: Element, root: Element): Trail {
  const trail: Trail = [];
  for (let element = target; element !== root && element.parentElement;) {
    trail.unshift({ element, index: [...element.parentElement.children].indexOf(element) });
    element = element.parentElement;
  }
  return trail;
}

/** The same control, drawn anew; or else what is around its place. */
function heirOf(trail: Trail, root: HTMLElement): HTMLElement {
  let heir = root;
  let at: Element | undefined = root;
  for (const { element, index } of trail) {
    const survives: boolean = element.parentElement === at;
    at = survives ? element : at.children[index];
    if (!at || !isUsable(at)) break;
    // Another control in its place would take a key that was not meant for it.
    const isSame = survives || (at.tagName === element.tagName && nameOf(at) === nameOf(element));
    if (isSame && at.matches(FOCUSABLE)) heir = at as HTMLElement;
  }
  return heir;
}

const nameOf = (element: Element) => element.ariaLabel ?? element.textContent;
