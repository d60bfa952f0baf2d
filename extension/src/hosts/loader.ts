/** The few lines that every widget carries. They fetch the views, which a kernel sends once. */
import type * as Views from "../index";
import { widgetFactory } from "./lifecycle";
import type { Model } from "./model";

declare global {
  var jitvizBundles: Map<string, Promise<typeof Views>> | undefined;
}

async function importBundle(model: Model): Promise<typeof Views> {
  const carrier = await model.widget_manager.get_model(model.get("_bundle").model);
  const url = URL.createObjectURL(new Blob([carrier.get("code")], { type: "text/javascript" }));
  try {
    return await import(url);
  } finally {
    URL.revokeObjectURL(url);
  }
}

function loadBundle(model: Model): Promise<typeof Views> {
  const bundles = (globalThis.jitvizBundles ??= new Map());
  const { digest } = model.get("_bundle");
  if (!bundles.has(digest)) {
    const loading = importBundle(model);
    bundles.set(digest, loading);
    loading.catch(() => bundles.delete(digest));
  }
  return bundles.get(digest);
}

export default widgetFactory(loadBundle);
