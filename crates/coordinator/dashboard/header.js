// The page's header and title, and the error of the last update.

import { $, renderIfChanged, setChildren } from "./dom.js";

const joinParts = (parts) => parts.filter(Boolean).join(" · ");

/** `alertText` leads the tab's title. Empty elements of `summaryParts` are omitted. */
export function updateHeader({ name, alertText, summaryParts }) {
  document.title = joinParts([alertText, name, "Reticent"]);
  setChildren($("#fleet"), name);
  setChildren($("#summary"), joinParts(summaryParts));
}

/** With `errorText`, the page's content is dimmed, because it is out of date. */
export function setConnectionState(text, severity, errorText = null) {
  renderIfChanged($("#link"), text, () => text);
  Object.assign($("#link"), { className: `badge ${severity}`, hidden: false });
  renderIfChanged($("#error"), errorText, () => errorText);
  $("#error").hidden = !errorText;
  document.body.classList.toggle("stale", Boolean(errorText));
}
