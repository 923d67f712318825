// The cards that plot the live accuracy and the calibration.

import { renderLineChart } from "./chart.js";
import { renderHeader, renderHeadline, renderNote, renderPlaceholder } from "./components.js";
import { $, setChildren } from "./dom.js";
import { formatCount, formatPercent, formatShortNumber } from "./format.js";

/** The minimum number of scored rounds in the window of a moving mean. */
const WINDOW_ROUNDS = 200;

const formatAxisPercent = (fraction) => `${formatShortNumber(100 * fraction)}%`;

/** Computes the moving mean of `key` from the cumulative means in `trend`. */
function computeMovingMean(trend, key, maxValue = 1) {
  return trend.map((point) => {
    const start = trend.findLast(({ scored }) => scored <= point.scored - WINDOW_ROUNDS) ?? { scored: 0, [key]: 0 };
    const mean = (point[key] * point.scored - start[key] * start.scored) / (point.scored - start.scored);
    // A corrected label changes the sum but not the count, so `mean` can be out of range.
    return { round: point.round, value: Math.max(0, Math.min(mean, maxValue)) };
  });
}

const getCumulativeMean = (trend, key) => trend.map((point) => ({ round: point.round, value: point[key] }));
const createSeries = (name, cssClass, points) => ({ name, cssClass, points });

/** Returns the content of each card, by element id. */
const buildClassificationCards = (status, trend) => ({
  accuracy: {
    title: "Live accuracy",
    value: formatPercent(status.live_accuracy),
    caption: `of ${formatCount(status.scored)} labelled`,
    note: `majority baseline ${formatPercent(status.commonest_class_accuracy)}`,
    series: [
      createSeries("Recent", "series-primary", computeMovingMean(trend, "accuracy")),
      createSeries("Cumulative", "series-secondary", getCumulativeMean(trend, "accuracy")),
    ],
    formatValue: formatAxisPercent,
  },
  calibration: {
    title: "Calibration",
    value: formatPercent(status.live_ece),
    caption: "expected error",
    series: [
      createSeries("Confidence", "series-reference", computeMovingMean(trend, "confidence")),
      createSeries("Accuracy", "series-primary", computeMovingMean(trend, "accuracy")),
    ],
    formatValue: formatAxisPercent,
  },
});

const buildRegressionCards = (status, trend) => ({
  accuracy: {
    title: "Mean absolute error",
    value: formatShortNumber(status.live_mae),
    caption: `over ${formatCount(status.scored)} labelled`,
    series: [
      createSeries("Recent", "series-primary", computeMovingMean(trend, "mae", Infinity)),
      createSeries("Cumulative", "series-secondary", getCumulativeMean(trend, "mae")),
    ],
    formatValue: formatShortNumber,
    includedValues: [0],
  },
  calibration: {
    title: "Calibration",
    value: formatPercent(status.live_coverage_90),
    caption: "inside the interval",
    series: [
      createSeries("Nominal", "series-reference", trend.map(({ round }) => ({ round, value: 0.9 }))),
      createSeries("Coverage", "series-primary", computeMovingMean(trend, "coverage_90")),
    ],
    formatValue: formatAxisPercent,
  },
});

export function updateMetrics(status, trend, clock) {
  const cards = (status.task.targets.length ? buildRegressionCards : buildClassificationCards)(status, trend);
  for (const [id, { title, value, caption, note, ...chart }] of Object.entries(cards)) {
    const card = $(`#${id}`);
    if (!status.scored || status.labels_are_selective) {
      const reason = status.scored ? "Unknown: the labelled rounds are not a random sample." : "No prediction has a label yet.";
      setChildren(card, renderHeader(title), renderPlaceholder(reason));
      continue;
    }
    const header = setChildren(card, renderHeader(title, renderNote(note))).firstChild;
    const plot = trend.length < 2 ? renderPlaceholder("The chart needs more labels.") : renderLineChart({ ...chart, width: header.clientWidth, clock });
    setChildren(card, header, renderHeadline(value, caption), plot);
  }
}
