/** The side panel: what the active notebook's kernel holds. */
import type { NotebookPanel } from "@jupyterlab/notebook";
import { Widget } from "@lumino/widgets";
import { fill, h } from "../base/dom";
import { jitvizIcon } from "./icon";
import { Link } from "./link";
import { type Polled, Polling } from "./polling";
import { counterRows, drawRow, grouped, isRunning, type Listing, type Row } from "./rows";

const NO_NOTEBOOK = "Open a notebook to see what its kernel has traced.";
const NOTHING = "Nothing is traced yet. Try %%trace after %load_ext jitviz, or jv.trace(fn, args).";
const LACKS = { "no kernel": "This notebook has no running kernel.", absent: NOTHING };

export class SidePanel extends Widget implements Polled {
  private notebook: NotebookPanel | null = null;
  private polling = new Polling(this);
  private heading = h("span.jv-muted.jv-clip");
  private message = h("p.jv-muted.jv-lab-message", { role: "status" });
  private list = h("div");
  private counters = h("div");
  private details = h("details", h("summary.jv-heading", "Trie counters"), this.counters);
  /** Kept between polls, so that a click or the focus survives a redraw. */
  private buttons = new Map<string, { element: HTMLElement; row: Row; drawn: string }>();
  private order = "";

  constructor(private open: (notebook: NotebookPanel, row: Row) => void) {
    super();
    this.id = "jitviz-panel";
    this.title.icon = jitvizIcon;
    this.title.caption = "jitviz";
    this.addClass("jv-fill");
    this.node.append(
      h(
        "div.jv-root.jv-lab-panel",
        h("div.jv-toolbar", h("span.jv-title", "jitviz"), this.heading),
        h("div.jv-lab-list", this.list, this.message, this.details),
      ),
    );
    this.showOnly(NO_NOTEBOOK);
  }

  follow(notebook: NotebookPanel | null): void {
    if (notebook === this.notebook) return;
    this.notebook?.title.changed.disconnect(this.showTitle, this);
    this.notebook = notebook;
    notebook?.title.changed.connect(this.showTitle, this);
    this.showTitle();
    this.showOnly(notebook ? "" : NO_NOTEBOOK);
    this.polling.follow(notebook && Link.of(notebook));
  }

  async poll(link: Link): Promise<boolean> {
    const { notebook } = this;
    const listing = await link.look<Listing>("list");
    if (notebook === this.notebook) this.draw(listing);
    return listing.rows.some(isRunning);
  }

  showLack(cause: keyof typeof LACKS | Error): void {
    this.showOnly(cause instanceof Error ? cause.message : LACKS[cause]);
  }

  protected override onAfterShow(): void {
    this.polling.wake();
  }

  private showTitle(): void {
    this.heading.textContent = this.notebook?.title.label ?? "";
  }

  private showOnly(message: string): void {
    this.draw({ rows: [], unlisted: 0, counters: {} }, message);
  }

  private draw({ rows, unlisted, counters }: Listing, ifEmpty = NOTHING): void {
    const buttons = new Map(rows.map((row) => [row.key, this.buttonFor(row)]));
    this.buttons = buttons;
    const order = [...buttons.keys()].join();
    if (order !== this.order) {
      this.order = order;
      fill(
        this.list,
        grouped(rows).map(([group, members]) =>
          h(
            "section",
            { "aria-label": group },
            h("div.jv-heading", group),
            members.map((row) => buttons.get(row.key)?.element),
          ),
        ),
      );
    }
    const more = unlisted ? `${unlisted.toLocaleString("en")} older ones are not listed.` : "";
    const message = rows.length ? more : ifEmpty;
    if (this.message.textContent !== message) this.message.textContent = message;
    this.details.hidden = !Object.values(counters).some(Boolean);
    fill(this.counters, counterRows(counters));
  }

  private buttonFor(row: Row) {
    const onclick = () => this.notebook && this.open(this.notebook, button.row);
    const button = this.buttons.get(row.key) ?? {
      element: h("button.jv-lab-row", { onclick }) as HTMLElement,
      row,
      drawn: "",
    };
    const text = JSON.stringify(row);
    if (text !== button.drawn) drawRow(button.element, row);
    return Object.assign(button, { row, drawn: text });
  }
}
