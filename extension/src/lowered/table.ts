/** The handle table. Only the rows in sight are on the page. */
import { type Child, fill, h, icon } from "../base/dom";
import { formatTime } from "../base/format";
import { onBrowse } from "./browsing";
import type { Context } from "./context";
import { Focus, type Handle, type Lowering, shortKernelName, timeOf } from "./lowering";
import { formatError, precisionColour } from "./measures";

const ROW_HEIGHT = 22;
const SPARE_ROWS = 4;
const [NARROW, WIDE] = [380, 660];

interface Column {
  title: string;
  hint?: string;
  width: string;
  /** Numbers that measure something sort from the largest. */
  isMeasure?: boolean;
  key(handle: Handle, lowering: Lowering): string | number;
  cell?(handle: Handle, context: Context): Child;
  isShown?(lowering: Lowering): boolean;
  /** It gives way in a table narrower than this. */
  leastWidth?: number;
}

function errorColumn(title: string, key: "own" | "error", hint: string): Column {
  return {
    title,
    hint,
    width: key === "own" ? "72px" : "62px",
    isMeasure: true,
    key: ({ accuracy }) => Math.min(accuracy?.[key] ?? -1, Number.MAX_VALUE),
    cell: ({ accuracy, remark }, { scale }) =>
      remark?.isRandom && (key === "error" || !accuracy)
        ? h("i.jv-muted", "random")
        : accuracy &&
          h(
            "span.jv-heated",
            { style: `--jv-heat: ${scale.errorHeat(key, accuracy[key])}` },
            { class: Number.isFinite(accuracy[key]) ? "" : "jv-alarm" },
            formatError(accuracy[key]),
          ),
    isShown: ({ hasErrors, hasRandom }) => hasErrors || hasRandom,
  };
}

const COLUMNS: Column[] = [
  { title: "Handle", width: "56px", key: ({ id }) => id },
  { title: "Op", width: "minmax(60px, 0.9fr)", key: ({ name }) => name },
  {
    title: "Scope",
    leastWidth: NARROW,
    width: "minmax(60px, 2.2fr)",
    key: ({ scope }) => scope,
    cell: ({ scope }) => h("span.jv-tail", h("bdi", scope)),
    isShown: ({ handles }) => [...handles.values()].some(({ scope }) => scope),
  },
  {
    title: "Line",
    leastWidth: WIDE,
    width: "minmax(40px, 1.25fr)",
    key: (handle, lowering) => lowering.placeOf(handle),
    cell: (handle, { lowering }) => h("span.jv-tail", h("bdi", lowering.placeOf(handle))),
    isShown: ({ graph }) => graph.frames.length > 0,
  },
  {
    title: "Kernel",
    leastWidth: WIDE,
    width: "minmax(70px, 1.25fr)",
    key: ({ kernels, fate }) => kernels[0]?.name ?? fate,
    cell: ({ kernels: [first, ...more], fate }) =>
      first
        ? [
            h("span", { title: first.name }, shortKernelName(first.name)),
            more.length > 0 && h("span.jv-muted", ` +${more.length}`),
          ]
        : h("i.jv-muted", fate),
  },
  {
    title: "Precision",
    leastWidth: WIDE,
    width: "60px",
    key: ({ kernels }) => kernels[0]?.precision ?? "",
    cell: ({ kernels: [first] }) => first && precisionLabel(first.precision),
    isShown: ({ kernels }) => kernels.some(({ precision }) => precision && precision !== "fp32"),
  },
  errorColumn("Own error", "own", "The relative error that its kernel makes on exact inputs"),
  errorColumn("Error", "error", "The relative error that has built up by here"),
  {
    title: "Time",
    hint: "Of its kernels, which fused handles share",
    width: "56px",
    isMeasure: true,
    key: ({ kernels }) => timeOf(kernels) ?? -1,
    cell: ({ kernels }) => [timeOf(kernels) ?? []].flat().map(formatTime),
    isShown: ({ totalTime }) => totalTime !== undefined,
  },
  {
    title: "Eager",
    hint: "The time of all the eager ops that its kernels replaced",
    width: "56px",
    isMeasure: true,
    key: ({ kernels }) => timeOf(kernels, "eagerTime") ?? -1,
    cell: ({ kernels }) => [timeOf(kernels, "eagerTime") ?? []].flat().map(formatTime),
    isShown: ({ totalEagerTime }) => totalEagerTime !== undefined,
  },
];

export function precisionLabel(precision: string, text = precision): HTMLElement {
  return h("span.jv-precision", { style: `--jv-paint: ${precisionColour(precision)}` }, text);
}

export class HandleTable {
  private filter = h("input", { placeholder: "Filter", "aria-label": "Filter handles" });
  private everything = h("input", { type: "checkbox", onchange: () => this.draw() });
  private count = h("span.jv-muted");
  private header = h("div.jv-handle.jv-handle-titles", { role: "row" });
  private sheet = h("div.jv-handle-rows");
  private scroller = h(
    "div.jv-handle-list",
    { tabindex: 0, role: "grid" },
    this.header,
    this.sheet,
  );
  readonly element = h(
    "section.jv-handles",
    { "aria-label": "Handles" },
    h(
      "div.jv-column-head",
      h("b", "Handles"),
      this.count,
      h("span.jv-spacer"),
      h(
        "label.jv-check",
        { title: "Also the handles that are in no kernel" },
        this.everything,
        "Show all",
      ),
      h("label.jv-field.jv-search-field.jv-filter", icon("search"), this.filter),
    ),
    this.scroller,
  );
  private columns: Column[] = [];
  private order = { column: COLUMNS[0], reversed: false };
  private listed: Handle[] = [];
  private rows = new Map<number, HTMLElement>();
  private anchor: Handle | undefined;
  private picked: Focus | null = null;
  /** Until the user takes over, it stays in sight as the page settles. */
  private pinned: Handle | undefined;
  private resizes = new ResizeObserver(() => this.columns.length && this.draw());

  constructor(private context: Context) {
    this.resizes.observe(this.scroller);
    this.scroller.onscroll = () => this.drawRows();
    this.scroller.onkeydown = (event) => this.onKey(event);
    onBrowse(this.element, () => (this.pinned = undefined));
    this.filter.oninput = () => {
      this.pinned = undefined;
      this.scroller.scrollTop = 0;
      this.draw();
    };
    this.filter.onkeydown = ({ key }) => key !== "Enter" || context.pick(new Focus(this.listed));
  }

  showFocus(): void {
    const { focus } = this.context;
    if (focus !== this.picked) this.anchor = this.pinned = focus.leading;
  }

  draw(): void {
    const { lowering, focus } = this.context;
    const words = this.filter.value.toLowerCase().split(/\s+/).filter(Boolean);
    const matches = (handle: Handle) => {
      const { id, op, name, scope, fate, kernels } = handle;
      const facts = kernels.length
        ? [kernels.map((k) => k.name), kernels[0].precision, fate === "recomputed" ? fate : ""]
        : [fate];
      const text = [op, name, scope, lowering.placeOf(handle), facts].join(" ").toLowerCase();
      return words.every((word) => word === String(id) || text.includes(word));
    };
    const showsAll = this.everything.checked || !lowering.kernels.length;
    const isListed = (handle: Handle) =>
      (showsAll ||
        handle.kernels.length > 0 ||
        handle.fate === "eager" ||
        handle.isMissing ||
        handle === focus.leading) &&
      (!words.length || matches(handle));
    const { column, reversed } = this.order;
    const sign = reversed === !!column.isMeasure ? 1 : -1;
    this.listed = [...lowering.handles.values()]
      .filter(isListed)
      .map((handle) => ({ handle, key: column.key(handle, lowering) }))
      .sort(({ key: a }, { key: b }) => (a < b ? -sign : a > b ? sign : 0))
      .map(({ handle }) => handle);
    const total = lowering.handles.size.toLocaleString("en");
    fill(this.count, `${this.listed.length.toLocaleString("en")} of ${total}`);
    const columns = COLUMNS.filter(
      ({ isShown, leastWidth = 0 }) =>
        this.scroller.offsetWidth >= leastWidth && (isShown?.(lowering) ?? true),
    );
    if (columns.length !== this.columns.length || columns.some((c, at) => c !== this.columns[at])) {
      this.columns = columns;
      this.drawHeader();
    }
    this.sheet.style.height = `${this.listed.length * ROW_HEIGHT}px`;
    if (this.pinned && this.scroller.clientHeight) this.reveal(this.pinned, true);
    this.drawRows();
  }

  dispose(): void {
    this.resizes.disconnect();
  }

  private drawHeader(): void {
    const widths = this.columns.map(({ width }) => width).join(" ");
    this.scroller.style.setProperty("--jv-columns", `14px ${widths}`);
    const title = (column: Column) => {
      const onclick = () => {
        this.order = { column, reversed: this.order.column === column && !this.order.reversed };
        this.scroller.scrollTop = 0;
        this.drawHeader();
        this.draw();
      };
      const direction = this.order.reversed === !!column.isMeasure ? "ascending" : "descending";
      return h(
        "button",
        { onclick, role: "columnheader", title: column.hint },
        { "aria-sort": this.order.column === column && direction },
        { class: column.isMeasure ? "jv-amount" : "" },
        column.title,
      );
    };
    fill(this.header, h("span"), this.columns.map(title));
  }

  private drawRows(): void {
    const { scroller, listed } = this;
    if (!this.columns.length) return;
    const first = Math.max(Math.floor(scroller.scrollTop / ROW_HEIGHT) - SPARE_ROWS, 0);
    const count = Math.ceil(scroller.clientHeight / ROW_HEIGHT) + 2 * SPARE_ROWS;
    const stale = this.rows;
    this.rows = new Map();
    listed.slice(first, first + count).forEach((handle, offset) => {
      const row = stale.get(handle.id) ?? this.sheet.appendChild(this.createRow(handle.id));
      stale.delete(handle.id);
      this.rows.set(handle.id, row);
      row.style.top = `${(first + offset) * ROW_HEIGHT}px`;
      this.fillRow(row, handle);
    });
    for (const row of stale.values()) row.remove();
  }

  /** A row outlasts updates, so that a click lands while errors come in. */
  private createRow(id: number): HTMLElement {
    const label = `Breakpoint at handle ${id}`;
    const gutter = h("button.jv-gutter", { title: label, "aria-label": label, tabindex: -1 });
    gutter.onclick = (event) => {
      event.stopPropagation();
      this.context.toggleBreakpoint(id, gutter.ariaPressed === "true" ? [id] : []);
    };
    const onclick = (event: MouseEvent) => this.onClick(this.context.lowering.find([id])[0], event);
    return h("div.jv-handle", { role: "row", "data-handle": id, onclick }, gutter);
  }

  private fillRow(row: HTMLElement, handle: Handle): void {
    const { context } = this;
    const { focus, lowering, next, state } = context;
    const gutter = row.firstElementChild as HTMLButtonElement;
    gutter.ariaPressed = String(!!state.debugger?.breakpoints.some((b) => b.target === handle.id));
    gutter.disabled = !context.can("step") || !handle.kernels.length;
    while (gutter.nextSibling) gutter.nextSibling.remove();
    for (const { cell, key, isMeasure } of this.columns) {
      const content = cell ? cell(handle, context) : key(handle, lowering);
      row.append(h("span.jv-clip", { role: "gridcell", class: isMeasure && "jv-amount" }, content));
    }
    row.title = [handle.op, handle.scope, lowering.placeOf(handle)].filter(Boolean).join("\n");
    row.ariaSelected = String(focus.chosen.has(handle));
    row.classList.toggle("jv-fused", focus.fused.has(handle));
    row.classList.toggle("jv-next", !!next && handle.kernels.includes(next));
  }

  private reveal(handle: Handle, centre: boolean): void {
    const { scroller } = this;
    const top = this.listed.indexOf(handle) * ROW_HEIGHT;
    const room = scroller.clientHeight - this.header.offsetHeight - ROW_HEIGHT;
    if (top < 0 || (top >= scroller.scrollTop && top <= scroller.scrollTop + room)) return;
    const above = centre ? Math.floor(room / 2 / ROW_HEIGHT) * ROW_HEIGHT : room;
    scroller.scrollTop = !centre && top < scroller.scrollTop ? top : top - above;
    // The browser's own event comes a frame later, by when a host may have moved the list.
    scroller.dispatchEvent(new Event("scroll"));
  }

  private onClick(handle: Handle, { shiftKey, ctrlKey, metaKey }: MouseEvent): void {
    const { chosen, handles } = this.context.focus;
    const from = this.anchor ? this.listed.indexOf(this.anchor) : -1;
    if (shiftKey && from >= 0) {
      const to = this.listed.indexOf(handle);
      return this.pick(this.listed.slice(Math.min(from, to), Math.max(from, to) + 1));
    }
    this.anchor = handle;
    if (!ctrlKey && !metaKey) this.pick([handle]);
    else this.pick(chosen.has(handle) ? handles.filter((h) => h !== handle) : [...handles, handle]);
  }

  private onKey(event: KeyboardEvent): void {
    const step = { ArrowDown: 1, ArrowUp: -1 }[event.key];
    const handle =
      step && this.listed[(this.anchor ? this.listed.indexOf(this.anchor) : -1) + step];
    if (step) event.preventDefault();
    if (!handle) return;
    this.anchor = handle;
    this.reveal(handle, false);
    this.pick([handle]);
  }

  private pick(handles: Handle[]): void {
    this.picked = new Focus(handles);
    this.context.pick(this.picked);
  }
}
