// The card of the newest prediction.

import { getClassColour, renderBadge, renderBar, renderClass, renderHeader, renderHeadline, renderName, renderNote, renderPlaceholder } from "./components.js";
import { $, html, setChildren } from "./dom.js";
import { formatCount, formatNumber, formatPercent } from "./format.js";

const TOP_CLASS_COUNT = 3;
const TOP_DEVICE_COUNT = 3;
const EVIDENCE_CAPTIONS = { slice: "reported", held: "held", verdict: "with only a verdict", nothing: "without data" };
const CALIBRATION_BADGES = {
  stale: { text: "Calibration stale", tooltip: "No recent labels have verified the confidence" },
  absent: { text: "Not calibrated", tooltip: "Too few labels have verified the confidence" },
};

export function updatePrediction(status, clock) {
  const { prediction, task } = status;
  const card = $("#prediction");
  card.classList.toggle("alarmed", Boolean(prediction?.alarm));
  card.classList.toggle("novel", Boolean(prediction?.unfamiliar));
  if (!prediction) return setChildren(card, renderHeader("Prediction"), renderPlaceholder("Predictions start when the first model is trained."));
  // Later rounds have closed without data from any device.
  const isOutdated = status.clock.open_round > prediction.round + 1;
  const calibration = CALIBRATION_BADGES[prediction.calibration];
  setChildren(
    card,
    renderHeader("Prediction", renderNote(clock.formatRound(prediction.round))),
    renderForecast(prediction, task),
    renderContributions(prediction),
    html(
      "footer",
      { class: "row" },
      prediction.alarm && renderBadge(prediction.unfamiliar ? `Alarm: ${prediction.class}` : "Alarm", "bad"),
      isOutdated && renderBadge(`${clock.formatLength(clock.currentRound - prediction.round)} old`, "warn", "No device has reported since"),
      calibration && !prediction.unfamiliar && renderBadge(calibration.text, "", calibration.tooltip),
      renderNote(formatEvidence(prediction)),
    ),
  );
}

function renderForecast(prediction, task) {
  if (!prediction.unfamiliar) return prediction.targets?.map(renderEstimate) ?? renderClassification(prediction, task);
  const estimates = prediction.targets?.map(({ name, mean }) => `${name} ${formatNumber(mean)}`).join(", ");
  return [
    renderHeadline(html("span", { class: "warn" }, "Unfamiliar"), ""),
    html("p", { class: "muted" }, "Unlike any labelled readings.", estimates && ` Unreliable estimate: ${estimates}.`),
  ];
}

function renderContributions({ contributions, unfamiliar }) {
  const entries = Object.entries(contributions).sort(([, left], [, right]) => right - left).slice(0, TOP_DEVICE_COUNT);
  const colour = unfamiliar ? "var(--unfamiliar)" : "var(--faint)";
  const renderRow = ([device, fraction]) => [renderName(device), renderBar(fraction, colour), html("span", {}, `${Math.round(100 * fraction)}%`)];
  return entries.length > 0 && [html("h3", {}, unfamiliar ? "Novelty by device" : "Evidence by device"), html("div", { class: "bars" }, entries.map(renderRow))];
}

function renderClassification({ class: predictedClass, confidence, probabilities }, task) {
  const topClasses = Object.entries(probabilities).sort(([, left], [, right]) => right - left).slice(0, TOP_CLASS_COUNT);
  const renderRow = ([className, probability]) => [
    renderClass(className, task),
    renderBar(probability, getClassColour(className, task)),
    html("span", {}, formatPercent(probability)),
  ];
  return [renderHeadline(renderName(predictedClass), `${formatPercent(confidence)} confidence`), html("div", { class: "bars" }, topClasses.map(renderRow))];
}

const renderEstimate = ({ name, mean, low, high }) =>
  html(
    "div",
    {},
    renderHeadline(formatNumber(mean), renderName(name)),
    html("p", { class: "muted small" }, `90% interval ${formatNumber(low)} to ${formatNumber(high)}`),
  );

function formatEvidence({ devices }) {
  const groups = Object.groupBy(Object.values(devices), (kind) => kind);
  const counts = Object.entries(EVIDENCE_CAPTIONS).map(([kind, caption]) => groups[kind] && `${formatCount(groups[kind].length)} ${caption}`);
  return `Devices: ${counts.filter(Boolean).join(", ")}`;
}
