import type { ViewFactory } from "./base/view";

/** The view for each `Feed.kind`. */
export const VIEWS: Record<string, ViewFactory> = {};
