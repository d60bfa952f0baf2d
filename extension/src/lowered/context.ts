/** What the parts of the view share. */
import type { Host } from "../base/view";
import type { Frame } from "../graph/data";
import type { Ability, MethodVerdict, State, Structure, Target } from "./data";
import type { Focus, Kernel, Lowering } from "./lowering";
import type { Scale } from "./measures";

export interface Context {
  readonly host: Host;
  readonly structure: Structure;
  readonly state: State;
  /** Of the method on screen, as `lowering` is. */
  readonly verdict: MethodVerdict;
  readonly lowering: Lowering;
  readonly focus: Focus;
  readonly scale: Scale;
  /** Whether a kernel is there to ask, with a module in it. */
  readonly canAsk: boolean;
  /** Whether there is also a sample to run this method on. */
  readonly canRun: boolean;
  /** What the kernel is doing, in words, or "". */
  readonly activity: string;
  /** The kernel that the debugger will run next. */
  readonly next: Kernel | undefined;
  /** Whether it can run, and its back end has this ability. */
  can(ability: Ability): boolean;
  /** Shows a line in the source. */
  reveal(frame: Frame): void;
  openMethod(name: string): void;
  /** Selects on the user's behalf. */
  pick(focus: Focus): void;
  /** Asks the feed, showing `activity` meanwhile and an error in place. */
  ask(name: string, args: Record<string, unknown>, activity: string): void;
  debug(action: string, args?: Record<string, unknown>): void;
  /** Clears these breakpoints, or if there are none sets one at `target`. */
  toggleBreakpoint(target: Target, existing: Target[]): void;
}
