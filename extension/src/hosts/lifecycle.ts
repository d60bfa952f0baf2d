/** What anywidget asks of a widget's module, given a way to get the views. */
import type { Listener, Model } from "./model";
import type { WidgetHost } from "./widget";

type Load = (model: Model) => Promise<{ WidgetHost: typeof WidgetHost }>;

export function widgetFactory(load: Load) {
  return () => {
    let host: Promise<WidgetHost>;
    return {
      // anywidget holds messages back until this returns, and gives up after two seconds.
      initialize({ model }: { model: Model }) {
        host = load(model).then((views) => new views.WidgetHost(model));
        const forward: Listener = (...message) => void host.then((to) => to.receive(...message));
        model.on("msg:custom", forward);
        return () => void host.then((loaded) => loaded.dispose());
      },
      async render({ el }: { el: HTMLElement }) {
        return (await host).render(el);
      },
    };
  };
}
