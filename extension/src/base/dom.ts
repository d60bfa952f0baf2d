/** Builds DOM from text and elements. Nothing here parses markup, so users' text stays text. */

export type Child = Node | string | number | false | null | undefined | Child[];
type Attribute = string | number | boolean | undefined | ((event: never) => void);
export type Attributes = Record<string, Attribute>;

function isAttributes(value: Attributes | Child): value is Attributes {
  return !!value && Object.getPrototypeOf(value) === Object.prototype;
}

function appendAll(element: Element, children: Child[]): void {
  for (const child of children) {
    if (Array.isArray(child)) appendAll(element, child);
    else if (child instanceof Node) element.append(child);
    else if (child || child === 0) element.append(String(child));
  }
}

function complete(element: Element, classes: string[], parts: (Attributes | Child)[]): void {
  element.classList.add(...classes);
  for (const part of parts) {
    if (!isAttributes(part)) {
      appendAll(element, [part]);
      continue;
    }
    for (const [name, value] of Object.entries(part)) {
      if (typeof value === "function") {
        element.addEventListener(name.slice("on".length), value as EventListener);
      } else if (name === "class") {
        if (value) element.classList.add(...String(value).split(" ").filter(Boolean));
      } else if (value !== undefined && value !== false) {
        element.setAttribute(name, String(value));
      }
    }
  }
}

type Tagged<Selector> = Selector extends `${infer Tag}.${string}` ? Tagged<Tag> : Selector;
type ElementOf<Selector> =
  Tagged<Selector> extends keyof HTMLElementTagNameMap
    ? HTMLElementTagNameMap[Tagged<Selector>]
    : HTMLElement;

/** `h("button.jv-button", { onclick: save, title: "Save" }, "Save")` */
export function h<Selector extends string>(
  selector: Selector,
  ...parts: (Attributes | Child)[]
): ElementOf<Selector> {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElement(tag);
  complete(element, classes, parts);
  return element as ElementOf<Selector>;
}

/** Like `h`, for SVG. */
export function svg(selector: string, ...parts: (Attributes | Child)[]): SVGElement {
  const [tag, ...classes] = selector.split(".");
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  complete(element, classes, parts);
  return element;
}

/** Replaces an element's children. */
export function fill(element: Element, ...children: Child[]): void {
  element.replaceChildren();
  appendAll(element, children);
}

declare global {
  var jitvizStyles: Set<string> | undefined;
}

// Shared by the widgets and the JupyterLab extension: a second copy would upset the sheets' order.
const addedStyles = (globalThis.jitvizStyles ??= new Set());

let shadowSheet: CSSStyleSheet | undefined;
let shadowStyles = 0;

function fillShadowSheet(): void {
  if (!shadowSheet || shadowStyles === addedStyles.size) return;
  shadowSheet.replaceSync([...addedStyles].join("\n"));
  shadowStyles = addedStyles.size;
}

/** Adds a style sheet to the page, once. */
export function addStyle(css: string): void {
  if (!addedStyles.has(css)) {
    addedStyles.add(css);
    document.head.append(h("style", css));
  }
  fillShadowSheet();
}

/** The page's sheets do not reach into a shadow root, such as marimo puts around a widget. */
export function styleShadowOf(node: Node): void {
  const tree = node.getRootNode();
  if (!(tree instanceof ShadowRoot)) return;
  shadowSheet ??= new CSSStyleSheet();
  fillShadowSheet();
  if (!tree.adoptedStyleSheets.includes(shadowSheet)) tree.adoptedStyleSheets.push(shadowSheet);
}

/** What has the focus. For a node in a shadow root, the document would name only its host. */
export function focusAround(node: Node): Element | null {
  return (node.getRootNode() as Partial<ShadowRoot>).activeElement ?? document.activeElement;
}

/** Scrolls `list` alone: `scrollIntoView` would move the notebook too. */
export function scrollWithin(list: HTMLElement, row: Element, centre = false): void {
  const outer = list.getBoundingClientRect();
  const inner = row.getBoundingClientRect();
  if (!centre && inner.top >= outer.top && inner.bottom <= outer.bottom) return;
  list.scrollTop += inner.top - outer.top - (outer.height - inner.height) / 2;
  // The browser's own event comes a frame later, by when a host may have moved the list.
  list.dispatchEvent(new Event("scroll"));
}

const ICONS = {
  search: "M7 12A5 5 0 1 0 7 2a5 5 0 0 0 0 10Zm3.6-1.4L14 14",
  fit: "M2 6V2h4M10 2h4v4M14 10v4h-4M6 14H2v-4",
  plus: "M8 3v10M3 8h10",
  minus: "M3 8h10",
  fold: "M5 2l3 3.5L11 2M5 14l3-3.5 3 3.5M3 8h10",
  pane: "M2 3h12v10H2ZM10 3v10",
  expand: "M9 2h5v5M14 2 9.5 6.5M7 14H2V9M2 14l4.5-4.5",
  settings: "M2 5h7m3 0h2M2 11h2m3 0h7M9 3.5h3v3H9ZM4 9.5h3v3H4Z",
  right: "m6 4 4 4-4 4",
  down: "m4 6 4 4 4-4",
  help: "M5.8 6a2.2 2.2 0 1 1 3.3 1.9C8.4 8.3 8 8.7 8 9.6M8 12.2v.1",
};

export type IconName = keyof typeof ICONS;

export function icon(name: IconName): SVGElement {
  const attributes = { viewBox: "0 0 16 16", "aria-hidden": "true" };
  return svg("svg.jv-icon", attributes, svg("path", { d: ICONS[name] }));
}

export function iconButton(name: IconName, label: string, onclick: () => void): HTMLButtonElement {
  return h("button.jv-icon-button", { title: label, "aria-label": label, onclick }, icon(name));
}
