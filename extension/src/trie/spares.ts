/** Branches that the feed sends ahead, and the view shows only when asked. */
import type { Place, Run, TrieData } from "./data";

/** `data` without the spare branches of the runs that are not `opened`. */
export function withoutSpares(data: TrieData, opened: Set<number>): TrieData {
  /** For each hidden run, the shown one that it is below. Parents come before their children. */
  const hiddenBelow = new Map<number, number>();
  for (const { id, parent, spare } of data.runs) {
    if (parent === null) continue;
    const above = hiddenBelow.get(parent) ?? (spare && !opened.has(parent) ? parent : undefined);
    if (above !== undefined) hiddenBelow.set(id, above);
  }
  const shown = <At extends Place | null>(place: At): At => {
    const run = hiddenBelow.get(place?.run ?? -1);
    return run === undefined ? place : { ...place, run, hidden: true };
  };
  const { watch } = data;
  const timeline = watch?.timeline.map((bar) => ({ ...bar, end: shown(bar.end) })) ?? [];
  return {
    ...data,
    runs: data.runs.filter(({ id }) => !hiddenBelow.has(id)),
    cursor: shown(data.cursor),
    newest: shown(data.newest),
    watch: watch && { ...watch, timeline },
  };
}

/** The runs that have to be opened for this one to show. */
export function forksAbove(data: TrieData, id: number | undefined): number[] {
  const runs = new Map<unknown, Run>(data.runs.map((run) => [run.id, run]));
  const forks = [];
  for (let run = runs.get(id); run && runs.delete(run.id); run = runs.get(run.parent)) {
    if (run.spare && run.parent !== null) forks.push(run.parent);
  }
  return forks;
}
