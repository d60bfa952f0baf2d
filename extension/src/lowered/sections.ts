/** Cuts the running order into a model's main blocks, to label an axis with. */
import type { Kernel } from "./lowering";

export interface Section {
  name: string;
  start: number;
  end: number;
}

const MOST_SECTIONS = 32;
/** A cut is fine enough once no section has more than this share of the kernels. */
const LARGEST_SHARE = 0.4;
const DEEPEST = 8;

/** A list's index belongs to its name: `encoder.block.3.norm` has three steps. */
export function stepsOf(scope: string): string[] {
  return scope.split(/\.(?!\d+(?:\.|$))/);
}

const sizeOf = ({ start, end }: Section) => end - start;

function stretchesOf(paths: string[][], depth: number): Section[] {
  const stretches: Section[] = [];
  paths.forEach((steps, at) => {
    const [name, last] = [steps.slice(0, depth).join("."), stretches.at(-1)];
    if (last?.name === name) last.end = at + 1;
    else stretches.push({ name, start: at, end: at + 1 });
  });
  return stretches;
}

function cut(paths: string[][], depth: number): Section[] {
  const sections: Section[] = [];
  for (const stretch of stretchesOf(paths, depth)) {
    const [{ name }, last] = [stretch, sections.at(-1)];
    // What runs between a block's parts, in the scope around them, stays with the last, unless
    // that part's name would then stand under kernels that are not its own.
    const isAround = !name || last?.name.startsWith(`${name}.`);
    if (last && (last.name === name || (isAround && sizeOf(stretch) <= sizeOf(last))))
      last.end = stretch.end;
    else sections.push(stretch);
  }
  return sections;
}

const known = new WeakMap<Kernel[], Section[]>();

export function sectionsOf(kernels: Kernel[]): Section[] {
  let best = known.get(kernels);
  if (best) return best;
  const paths = kernels.map(({ scope }) => stepsOf(scope));
  const isLarge = (section: Section) =>
    !!section.name && sizeOf(section) > kernels.length * LARGEST_SHARE;
  best = cut(paths, 1);
  for (let depth = 2; depth <= DEEPEST && best.some(isLarge); depth++) {
    const finer = cut(paths, depth);
    if (finer.length > MOST_SECTIONS) break;
    best = finer;
  }
  known.set(kernels, best);
  return best;
}
