import type { ViewFactory } from "./base/view";
import { TraceView } from "./trace/view";

/** The view for each `Feed.kind`. */
export const VIEWS: Record<string, ViewFactory> = {
  trace: (root, host) => new TraceView(root, host),
};
