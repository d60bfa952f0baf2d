export type { Host, SourcePlace, View } from "./base/view";
export { mountStored, STORED_MIME, type Stored, unpack } from "./hosts/stored";
export { WidgetHost } from "./hosts/widget";
export { mount } from "./mount";
