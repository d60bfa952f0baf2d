/** What is known of a selection besides, where `torch.compile` made its kernels. */
import type { Child } from "../base/dom";
import { formatTime } from "../base/format";
import { type Focus, type Lowering, timeOf, unique } from "./lowering";
import { formatError, formatGain } from "./measures";

const BY_LINE = "Only by line: the compiled code runs other ops there than eager PyTorch does";
const NEAREST = "Eager PyTorch has no ops for this work. These are the ones that it serves.";

export function compiledFacts({ compiled }: Lowering, focus: Focus): [string, Child][] {
  if (!compiled) return [];
  const { handles, kernels } = focus;
  const found: [string, Child][] = [];
  const [time, eager] = [timeOf(kernels), timeOf(kernels, "eagerTime")];
  if (time !== undefined && eager !== undefined)
    found.push(["Eager", `${formatTime(eager)}, so ${formatGain(time, eager)} compiled`]);
  const remarks = handles.flatMap(({ remark }) => remark ?? []);
  const last = remarks.findLast(({ nearer }) => nearer);
  if (last) {
    const distances = `compiled ${formatError(last.compiled)}, eager ${formatError(last.eager)}`;
    found.push(["From float64", distances]);
  }
  const [note] = remarks.flatMap(({ note }) => note || []);
  if (note) found.push(["Note", note[0].toUpperCase() + note.slice(1)]);
  const graphs = kernels.map(
    ({ position: at }) => `${compiled.graph[at]}, ${compiled.stage[at] ? "backward" : "forward"}`,
  );
  if (graphs.length) found.push(["Graph", unique(graphs).join("; ")]);
  if (kernels.length === 1 && compiled.match[kernels[0].position] === "nearest")
    found.push(["Match", NEAREST]);
  else if (handles.some(({ id }) => compiled.byLine.includes(id))) found.push(["Match", BY_LINE]);
  return found;
}
