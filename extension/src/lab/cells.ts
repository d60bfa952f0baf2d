/** Finds the cell and line that a kernel's file name and line number stand for. */
import type { Cell, ICodeCellModel } from "@jupyterlab/cells";
import type { Notebook } from "@jupyterlab/notebook";
import type { SourcePlace } from "../base/view";

const IPYKERNEL_SEED = 0xc70f6907;
const CELL_MAGIC = /^%%(\w+)\s*(.*)/;
const TIMED_LINE = /%time[ \t]+(.*\S)/;

/** ipykernel names a cell's file after the 32-bit MurmurHash2 of its text. */
function murmur2(text: string): number {
  const bytes = new TextEncoder().encode(text);
  const words = new DataView(bytes.buffer);
  const mix = (value: number) => Math.imul(value, 0x5bd1e995);
  const whole = bytes.length - (bytes.length % 4);
  let hash = IPYKERNEL_SEED ^ bytes.length;
  for (let at = 0; at < whole; at += 4) {
    const word = mix(words.getUint32(at, true));
    hash = mix(hash) ^ mix(word ^ (word >>> 24));
  }
  const tail = bytes.subarray(whole);
  if (tail.length) hash = mix(tail.reduce((sum, byte, at) => sum ^ (byte << (8 * at)), hash));
  hash = mix(hash ^ (hash >>> 13));
  return (hash ^ (hash >>> 15)) >>> 0;
}

/** IPython numbers a cell's lines from the first that is not blank. */
const leadingBlanks = (lines: string[]) =>
  Math.max(
    lines.findIndex((line) => line.trim()),
    0,
  );

/** A cell's text when it ran, and the index in it of its file's first line. */
interface Run {
  text: string;
  start: number;
}

/** The files that running `text` may make, by name. */
function filesOf(text: string): Map<string, Run> {
  const lines = text.split("\n");
  const start = leadingBlanks(lines);
  const files = new Map<string, Run>();
  const add = (code: string, start: number) => files.set(`${murmur2(code)}.py`, { text, start });
  add(text, start);
  // One cell magic may stand under another.
  for (let at = start, magic; (magic = CELL_MAGIC.exec(lines[at] ?? ""));) {
    const rest = lines.slice(at + 1);
    const body = rest.join("\n").replace(/\n?$/, "\n");
    // As `jitviz.views.cell` compiles a body, as magics like %%capture do, and `jitviz.ir.timed`.
    add(`${`# %%${magic[1]} ${magic[2]}`.trimEnd()}\n${body}`, at);
    at += 1 + leadingBlanks(rest);
    add(body, at);
    add(body.trimEnd(), at);
  }
  for (const [at, line] of lines.entries()) {
    const timed = TIMED_LINE.exec(line);
    if (timed) add(timed[1], at);
  }
  return files;
}

/** Where a line of the run's file is in `now`, counted from 0: the nearest line with its text. */
function followLine(run: Run, now: string, line: number): number {
  const [before, after] = [run.text.split("\n"), now.split("\n")];
  const was = run.start + line - 1;
  const same = [...after.keys()].filter((at) => after[at].trim() === before[was]?.trim());
  return same.sort((a, b) => Math.abs(a - was) - Math.abs(b - was))[0] ?? was;
}

const textOf = (cell: Cell) => cell.model.sharedModel.getSource();

export interface CellLine {
  cell: Cell;
  line: number;
}

export class Cells {
  /** What has run in this page, by file name. It finds a cell that was edited since. */
  private runs = new Map<string, Run & { id: string }>();

  noteRun(cell: Cell): void {
    for (const [file, run] of filesOf(textOf(cell))) {
      this.runs.set(file, { ...run, id: cell.model.id });
    }
  }

  /** The cell that has, or had, the text of the place's file. */
  find(notebook: Notebook, place: SourcePlace): CellLine | null {
    const file = place.path.split(/[/\\]/).at(-1) ?? "";
    const noted = this.runs.get(file);
    const found = notebook.widgets.flatMap((cell) => {
      const isNoted = cell.model.id === noted?.id;
      const run = filesOf(textOf(cell)).get(file) ?? (isNoted ? noted : undefined);
      if (!run || cell.model.type !== "code") return [];
      const rank = ranAs(cell, place) ? 2 : Number(isNoted);
      return { cell, line: followLine(run, textOf(cell), place.line), rank };
    });
    return found.sort((a, b) => b.rank - a.rank)[0] ?? null;
  }

  /** The cell with the place's number in `In[…]`, which a restart may have reused. */
  guess(notebook: Notebook, place: SourcePlace): CellLine | null {
    const cell = notebook.widgets.find((cell) => ranAs(cell, place));
    return cell ? { cell, line: leadingBlanks(textOf(cell).split("\n")) + place.line - 1 } : null;
  }
}

function ranAs(cell: Cell, place: SourcePlace): boolean {
  return place.title === `Cell In[${(cell.model as ICodeCellModel).executionCount}]`;
}
