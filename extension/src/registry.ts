import type { ViewFactory } from "./base/view";
import { ClusterView } from "./cluster/view";
import { LoweredView } from "./lowered/view";
import { MemoryView } from "./memory/view";
import { ModuleView } from "./module/view";
import { DiffView } from "./diff/view";
import { TraceView } from "./trace/view";
import { TrieView } from "./trie/view";

/** The view for each `Feed.kind`. */
export const VIEWS: Record<string, ViewFactory> = {
  cluster: (root, host) => new ClusterView(root, host),
  lowered: (root, host) => new LoweredView(root, host),
  memory: (root, host) => new MemoryView(root, host),
  module: (root, host) => new ModuleView(root, host),
  diff: (root, host) => new DiffView(root, host),
  trace: (root, host) => new TraceView(root, host),
  trie: (root, host) => new TrieView(root, host),
};
