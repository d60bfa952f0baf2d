/** Finds the cell and line that a kernel's file name and line number stand for. */
import type { Cell, ICodeCellModel } from "@jupyterlab/cells";
import type { Notebook } from "@jupyterlab/notebook";
import type { SourcePlace } from "../base/view";

const IPYKERNEL_SEED = 0xc70f6907;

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

function fileNameOf(text: string): string {
  const lines = text.split("\n");
  const [first, ...body] = lines.slice(leadingBlanks(lines));
  const magic = /^%%(trace|watch)\b\s*(.*)/.exec(first);
  if (!magic) return `${murmur2(text)}.py`;
  // As `jitviz.views.cell` compiles it.
  const compiled = [`# %%${magic[1]} ${magic[2]}`.trimEnd(), ...body].join("\n");
  return `${murmur2(compiled.endsWith("\n") ? compiled : `${compiled}\n`)}.py`;
}

/** Where line `line` of `ran` is in `now`, counted from 0: the nearest line with its text. */
function followLine(ran: string, now: string, line: number): number {
  const [before, after] = [ran.split("\n"), now.split("\n")];
  const was = leadingBlanks(before) + line - 1;
  const same = [...after.keys()].filter((at) => after[at].trim() === before[was]?.trim());
  return same.sort((a, b) => Math.abs(a - was) - Math.abs(b - was))[0] ?? was;
}

export interface CellLine {
  cell: Cell;
  line: number;
  /** Whether only its number in `In[…]` tells of the cell, which a restart may have reused. */
  guessed: boolean;
}

export class Cells {
  /** What has run in this page, by file name. It finds a cell that was edited since. */
  private runs = new Map<string, { id: string; text: string }>();

  noteRun({ model }: Cell): void {
    const text = model.sharedModel.getSource();
    this.runs.set(fileNameOf(text), { id: model.id, text });
  }

  find(notebook: Notebook, place: SourcePlace): CellLine | null {
    const file = place.path.split(/[/\\]/).at(-1) ?? "";
    const count = Number(/\[(\d+)]/.exec(place.title)?.[1]);
    const textOf = (cell: Cell) => cell.model.sharedModel.getSource();
    const ranAs = (cell: Cell) => (cell.model as ICodeCellModel).executionCount === count;
    const cells = notebook.widgets.filter((cell) => cell.model.type === "code");
    const unchanged = cells.filter((cell) => fileNameOf(textOf(cell)) === file);
    const run = this.runs.get(file);
    const known =
      unchanged.find(ranAs) ?? cells.find((cell) => cell.model.id === run?.id) ?? unchanged[0];
    const cell = known ?? cells.find(ranAs);
    if (!cell) return null;
    const line = followLine(run?.text ?? textOf(cell), textOf(cell), place.line);
    return { cell, line, guessed: !known };
  }
}
