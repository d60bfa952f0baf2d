/** One call, decoded; and for a failed one, its error and the line to blame. */
import { type Child, fill, h } from "../base/dom";
import { formatBytes, formatTime } from "../base/format";
import { listing, yourLine } from "../base/listing";
import type { Host } from "../base/view";
import { type Call, hostOf, type Place, TONES } from "./data";

export function callDetails(call: Call, host: Host): Child {
  const facts: [string, string | false | null | undefined][] = [
    ["Schema", call.detail !== "asynchronous" && call.detail],
    ["Execution", call.detail === "asynchronous" && call.detail],
    ...call.arguments.map(([name, text], at): [string, string] => [name || `Argument ${at}`, text]),
    ["Reply", call.result],
    ["Message", call.bytes ? formatBytes(call.bytes) : "Refused before it was sent"],
    ["Worker", call.worker && hostOf(call.worker)],
    ["Waited", call.started !== null && formatTime((call.started - call.submitted) * 1e6)],
    ["Ran", call.seconds !== null && formatTime(call.seconds * 1e6)],
    ["Called from", call.site && nameOf(call.site)],
  ];
  return [
    h(
      "header",
      h("span.jv-title", call.target),
      typeof call.sample === "number" && h("b", `sample ${call.sample}`),
      h("span.jv-muted", `call ${call.id}`),
      h("span.jv-spacer"),
      h("span.jv-badge", { class: TONES[call.state] }, call.state),
    ),
    call.error && h("div.jv-notice.jv-bad", call.error.split("\n")[0]),
    call.blame.length > 0 && blame(call, host),
    h("div.jv-heading", "Call"),
    h(
      "div.jv-call-facts",
      facts.map(([name, text]) => text && [h("span.jv-muted", name), h("span.jv-mono", text)]),
    ),
    call.error.includes("\n") && h("details", h("summary", "Whole error"), h("pre", call.error)),
  ];
}

function nameOf(place: Place): string {
  return `${place.title.split("/").at(-1)}:${place.line}`;
}

/** For a failure inside a library: the user's line that led there, or else that made the call. */
function ownLine({ blame, site }: Call, show: (place: Place) => void): Child {
  const place = blame[0].own === false && (blame.find(({ own }) => own) ?? site);
  if (!place) return null;
  const text = place.lines.find(([line]) => line === place.line)?.[1].trim();
  return yourLine(nameOf(place), text ?? "", () => show(place));
}

function blame(call: Call, host: Host): Child {
  const places = call.blame;
  const source = h("div");
  const rows = places.map((place) =>
    h(
      "button.jv-caller",
      { onclick: () => show(place) },
      h("span.jv-clip", place.function),
      h("span.jv-muted.jv-clip", nameOf(place)),
    ),
  );
  const show = (place: Place) => {
    rows.forEach((row, index) => row.classList.toggle("jv-selected", places[index] === place));
    const { path, title, line } = place;
    const onclick = () => host.openSource?.({ path, title, line });
    fill(
      source,
      h(
        "div.jv-heading",
        h("span.jv-clip", { title: path }, nameOf(place)),
        h("span.jv-spacer"),
        host.openSource && h("button.jv-link", { onclick }, "Go to source"),
      ),
      listing(place.lines, { marked: [line] }),
    );
  };
  show(places[0]);
  return [
    ownLine(call, show),
    source,
    places.length > 1 && [h("div.jv-heading", "Call stack"), rows],
  ];
}
