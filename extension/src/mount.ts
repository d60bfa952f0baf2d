import { addStyle, h, styleShadowOf } from "./base/dom";
import { keepKeys } from "./base/keyboard";
import theme from "./base/theme.css";
import type { Host, View } from "./base/view";
import { fontFamily } from "./graph/text";
import { VIEWS } from "./registry";

/** Shows a view in `parent`. A view that fails shows its error in place. */
export function mount(kind: string, parent: HTMLElement, host: Host): View {
  addStyle(theme);
  const root = h("div.jv-root", { "data-kind": kind });
  keepKeys(root);
  // VS Code sets another font around a widget than the one that boxes are measured in.
  root.style.setProperty("--jv-font", fontFamily());
  parent.append(root);
  styleShadowOf(root);
  const failure = h("div.jv-notice.jv-bad", { role: "alert" });
  const guarded = (action: () => void) => {
    try {
      action();
    } catch (error) {
      console.error(error);
      failure.textContent = `jitviz cannot show this: ${String(error)}`;
      root.prepend(failure);
    }
  };
  let view: View | undefined;
  guarded(() => {
    if (!Object.hasOwn(VIEWS, kind)) throw new Error(`no view of kind "${kind}" in this version`);
    view = VIEWS[kind](root, host) as View;
  });
  return {
    update: (data, fresh) => guarded(() => view?.update(data, fresh)),
    setSelection: (ids) => guarded(() => view?.setSelection(ids)),
    disconnect: () => view?.disconnect?.(),
    dispose() {
      view?.dispose();
      root.remove();
    },
  };
}
