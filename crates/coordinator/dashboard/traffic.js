// The card that compares the fleet's modelled bytes on the wire with those of sending every slice.

import { renderBar, renderHeader, renderHeadline, renderNote, renderPlaceholder } from "./components.js";
import { $, html, setChildren } from "./dom.js";
import { formatBytes, formatPercent, formatQuantity, formatShortNumber, sum } from "./format.js";

const TITLE = "Traffic";

export const countSlices = (device) => sum(Object.values(device.slices));

export function updateTraffic({ devices }) {
  const sumField = (key) => sum(devices.map((device) => device[key]));
  const [usedBytes, passiveBytes, messageCount] = ["wire_bytes", "passive_wire_bytes", "messages"].map(sumField);
  if (!passiveBytes) return setChildren($("#traffic"), renderHeader(TITLE), renderPlaceholder("No device has reported yet."));
  const ratio = passiveBytes / usedBytes;
  const sentFraction = Math.min(sum(devices.map(countSlices)) / sumField("rounds"), 1);
  const renderMeter = (caption, byteCount, colour) =>
    html(
      "div",
      { class: "meter" },
      html("span", {}, caption),
      html("strong", {}, formatBytes(byteCount)),
      renderBar(byteCount / Math.max(usedBytes, passiveBytes), colour),
    );
  setChildren(
    $("#traffic"),
    renderHeader(TITLE, renderNote("modelled, with TCP/IP and TLS")),
    renderHeadline(`${formatShortNumber(Math.max(ratio, 1 / ratio))}×`, ratio >= 1 ? "fewer bytes" : "more bytes"),
    renderMeter("Used", usedBytes),
    renderMeter("Sending every slice", passiveBytes, "var(--faint)"),
    html("footer", { class: "muted small" }, `${formatQuantity(messageCount, "message")}, ${formatPercent(sentFraction)} of slices`),
  );
}
