import { widgetFactory } from "./hosts/lifecycle";
import { WidgetHost } from "./hosts/widget";

export type { Host, SourcePlace, View } from "./base/view";
export { mountStored, STORED_MIME, type Stored, unpack } from "./hosts/stored";
export { mount } from "./mount";
export { WidgetHost };

/** Where widgets cannot share their code, this whole module is each widget's own. */
export default widgetFactory(async () => ({ WidgetHost }));
