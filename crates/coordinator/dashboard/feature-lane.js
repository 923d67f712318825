// A lane of the timeline that plots one feature with its usual range.

import { formatPolyline } from "./chart.js";
import { renderName } from "./components.js";
import { html, setChildren, svg } from "./dom.js";
import { formatNumber, formatRange } from "./format.js";
import { MIN_MARK_PIXELS, buildValueAxis, renderLane, renderPath } from "./lanes.js";
import { findBucket, splitIntoRuns } from "./view-data.js";

const HEIGHT = 64;
/** A bucket is shaded if it has a value this many widths of the usual range outside that range. */
const UNUSUAL_MARGIN = 0.5;

const hasValue = ({ mean }) => mean !== null;

function isUnusual({ min, max }, usual) {
  const margin = usual && UNUSUAL_MARGIN * (usual.high - usual.low);
  return Boolean(usual) && min !== null && (min < usual.low - margin || max > usual.high + margin);
}

/** Moves the features with unusual values first. The others are sorted by name, because noise changes their ranks. */
export function sortFeatures(features) {
  const hasUnusualValue = ({ buckets, usual }) => buckets.some((bucket) => isUnusual(bucket, usual));
  const { true: unusual = [], false: others = [] } = Object.groupBy(features, hasUnusualValue);
  return [...unusual, ...others.sort((left, right) => left.name.localeCompare(right.name))];
}

/** Returns the lane's `element`, and `showRound(round)`, which shows the value in `round`, or the last value for null. */
export function renderFeatureLane(scale, { name, usual, buckets }) {
  const readout = html("span", { class: "readout" });
  const showRound = (round) => {
    const bucket = round === null ? buckets.findLast(hasValue) : findBucket(buckets, round);
    if (!bucket || !hasValue(bucket)) return setChildren(readout, html("span", { class: "muted" }, "no value"));
    const text = round === null || bucket.min === bucket.max ? formatNumber(bucket.mean) : formatRange(bucket.min, bucket.max);
    setChildren(readout, bucket.state === "held" && html("span", { class: "muted" }, "held "), html("strong", { class: isUnusual(bucket, usual) && "warn" }, text));
  };
  const heading = [html("strong", {}, renderName(name)), usual && html("span", { class: "muted" }, `usually ${formatRange(usual.low, usual.high)}`), readout];
  const element = renderLane(scale, HEIGHT, heading, buckets.some(hasValue) && renderShapes(scale, buckets, usual));
  element.classList.add("feature");
  return { element, showRound };
}

function renderShapes(scale, buckets, usual) {
  const values = buckets.filter(hasValue).flatMap(({ min, max }) => [min, max]);
  const { y, axis } = buildValueAxis(usual ? [...values, usual.low, usual.high] : values, HEIGHT);
  const toPoint = (bucket) => [scale.getCentre(bucket), y(bucket.mean)];
  const formatExtent = (bucket) => `M${scale.getCentre(bucket).toFixed(1)},${y(bucket.min).toFixed(1)}V${y(bucket.max).toFixed(1)}`;
  const isReported = (bucket) => bucket.state === "reported" && hasValue(bucket);
  const listRuns = (isIncluded) =>
    splitIntoRuns(buckets, (previous, next) => isIncluded(previous) && isIncluded(next)).filter(([first]) => isIncluded(first));
  // A value stays in effect until the next one, unless the device is absent.
  const formatSteps = (run) => {
    const points = run.filter(hasValue).map(toPoint);
    return points.length ? `M${points[0]}${points.map(([x, y]) => `H${x}V${y}`).join("")}H${scale.getCentre(run.at(-1))}` : "";
  };
  return [
    axis,
    renderPath("unusual", buckets.filter((bucket) => isUnusual(bucket, usual)), (bucket) => scale.formatRectangle(bucket, 0, HEIGHT, MIN_MARK_PIXELS)),
    usual && svg("rect", { class: "usual", width: scale.width, y: y(usual.high) - 1, height: y(usual.low) - y(usual.high) + 2 }),
    renderPath("held", listRuns((bucket) => hasValue(bucket) || bucket.state === "verdict"), formatSteps),
    renderPath("extent", buckets.filter(hasValue).filter(({ min, max }) => min < max), formatExtent),
    renderPath("reported", listRuns(isReported), (run) => `${formatPolyline(run.map(toPoint))}h0`),
  ];
}
