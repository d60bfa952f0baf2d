import type { ViewFactory } from "./base/view";
import { ModuleView } from "./module/view";
import { DiffView } from "./diff/view";
import { TraceView } from "./trace/view";

/** The view for each `Feed.kind`. */
export const VIEWS: Record<string, ViewFactory> = {
  module: (root, host) => new ModuleView(root, host),
  diff: (root, host) => new DiffView(root, host),
  trace: (root, host) => new TraceView(root, host),
};
