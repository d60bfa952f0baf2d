/** Where calls lie along the lanes. Long pauses are cut out, or one would squeeze the rest flat. */
import { type Call, durationOf } from "./data";

export interface Bar {
  call: Call;
  /** In seconds of the shortened time. */
  start: number;
  end: number;
  /** Calls that overlap on one worker take different tracks. */
  track: number;
}

export interface Timeline {
  bars: Map<string, Bar[]>;
  /** Where pauses were cut out. */
  cuts: number[];
  length: number;
}

const LONGEST_PAUSE = 0.25;
const CUT_SHARE = 0.02;

export function layOut(calls: Call[], now: number): Timeline {
  const spans = calls
    .flatMap((call) => (call.started === null ? [] : [{ call, start: call.started, end: 0 }]))
    .sort((a, b) => a.start - b.start);
  // First without the pauses, counting how many came before each call.
  let [removed, reach, pauses] = [spans[0]?.start ?? 0, 0, 0];
  const cuts: number[] = [];
  const packed = spans.map(({ call, start }) => {
    if (start - removed - reach > LONGEST_PAUSE) {
      removed = start - reach;
      cuts.push(reach);
      pauses += 1;
    }
    const end = start - removed + (durationOf(call, now) ?? 0);
    reach = Math.max(reach, end);
    return { call, start: start - removed, end, pauses };
  });
  const gap = reach * Math.min(CUT_SHARE, 0.3 / Math.max(pauses, 1));
  const bars = new Map<string, Bar[]>();
  const busyUntil = new Map<string, number[]>();
  for (const { call, start, end, pauses } of packed) {
    const worker = call.worker ?? "";
    const tracks = busyUntil.get(worker) ?? [];
    const free = tracks.findIndex((until) => until <= start + 1e-3);
    const track = free < 0 ? tracks.length : free;
    tracks[track] = end;
    busyUntil.set(worker, tracks);
    if (!bars.has(worker)) bars.set(worker, []);
    bars.get(worker)?.push({ call, start: start + pauses * gap, end: end + pauses * gap, track });
  }
  return {
    bars,
    cuts: cuts.map((at, index) => at + (index + 0.5) * gap),
    length: Math.max(reach + pauses * gap, 1e-6),
  };
}
