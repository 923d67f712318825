// The lanes of the timeline that show predictions and labels.

import { formatPolyline } from "./chart.js";
import { getClassColour, renderName } from "./components.js";
import { html, svg } from "./dom.js";
import { formatNumber, formatPercent } from "./format.js";
import { MIN_MARK_PIXELS, buildValueAxis, renderLane, renderPath } from "./lanes.js";
import { findBucket, isAdjacent, listClasses, listSegments, splitIntoRuns } from "./view-data.js";

/** In pixels. */
const HEIGHT = { predictions: 44, labels: 16, target: 84, marker: 5 };
const CHARACTER_PIXELS = 8;

export function renderPredictionLanes(scale, { predictions, labels }, { task, wanted: requests }) {
  const renderMarks = (cssClass, spans, top, height) => renderPath(cssClass, spans, (span) => scale.formatRectangle(span, top, height, MIN_MARK_PIXELS));
  const renderFlag = (flag, top, height) => renderMarks(flag, predictions.filter((bucket) => bucket[flag]), top, height);
  const requestSpans = requests.map(({ rounds }) => rounds).filter(({ start, end }) => end > scale.view.start && start < scale.view.end);
  if (task.targets.length) {
    const marks = [renderFlag("unfamiliar", 0, HEIGHT.marker), renderMarks("requested", requestSpans, HEIGHT.target - 2, 2)];
    return task.targets.map((name, index) => renderTargetLane(scale, { predictions, labels, name, index, marks: marks.map((mark) => mark.cloneNode()) }));
  }
  return [
    renderLane(
      scale,
      HEIGHT.predictions,
      [html("strong", {}, "Prediction"), html("span", { class: "muted" }, "bar height: confidence")],
      renderClassBars(scale, predictions, task, HEIGHT.predictions),
      renderFlag("unfamiliar", 0, HEIGHT.predictions),
      renderFlag("alarm", 0, HEIGHT.marker),
      renderSegmentNames(scale, predictions, HEIGHT.predictions - 6),
    ),
    renderLane(
      scale,
      HEIGHT.labels,
      html("strong", {}, "Labels"),
      renderMarks("requested", requestSpans, HEIGHT.labels / 2 - 1, 2),
      renderClassBars(scale, labels, task, HEIGHT.labels),
      renderSegmentNames(scale, labels, HEIGHT.labels - 4),
    ),
  ];
}

/** Stacks the classes of each bucket by their numbers of rounds. Each gets a minimum height. */
function renderClassBars(scale, buckets, task, laneHeight) {
  const bars = buckets.flatMap((bucket) => {
    const classes = listClasses(bucket);
    const totalHeight = laneHeight * (bucket.confidence ?? 1);
    const minHeight = Math.min(2 * MIN_MARK_PIXELS, totalHeight / classes.length);
    const roundHeight = (totalHeight - minHeight * classes.length) / (bucket.total - (bucket.unfamiliar ?? 0));
    let top = laneHeight;
    return classes.map(([className, roundCount]) => {
      const height = minHeight + roundCount * roundHeight;
      return { className, path: scale.formatRectangle(bucket, (top -= height), height, 1) };
    });
  });
  return [...Map.groupBy(bars, ({ className }) => className)].map(([className, group]) =>
    renderPath("class-bars", group, ({ path }) => path, { fill: getClassColour(className, task) }),
  );
}

/** Names each segment that is wide enough for its name. */
function renderSegmentNames({ x }, buckets, baseline) {
  return listSegments(buckets).map(({ start, end, buckets: [first] }) => {
    const name = first.unfamiliar ? "unfamiliar" : listClasses(first).at(-1)[0];
    return x(end) - x(start) > CHARACTER_PIXELS * (name.length + 1) && svg("text", { class: "segment-name", x: x(start) + 5, y: baseline }, name);
  });
}

function renderTargetLane(scale, { predictions, labels, name, index, marks }) {
  const selectTarget = (buckets) => buckets.map((bucket) => ({ ...bucket, ...bucket.targets?.[index] })).filter(({ mean }) => Number.isFinite(mean));
  const [estimates, targetLabels] = [predictions, labels].map(selectTarget);
  const heading = [html("strong", {}, renderName(name)), html("span", { class: "muted" }, "prediction, 90% interval and labels")];
  const values = [...estimates, ...targetLabels].flatMap(({ min, max }) => [min, max]);
  if (!values.length) return renderLane(scale, HEIGHT.target, heading, marks);
  const { y, axis } = buildValueAxis(values, HEIGHT.target);
  const runs = splitIntoRuns(estimates, isAdjacent);
  const toPoints = (run, key) => run.map((bucket) => [scale.getCentre(bucket), y(bucket[key])]);
  return renderLane(
    scale,
    HEIGHT.target,
    heading,
    axis,
    renderPath("interval", runs, (run) => formatPolyline([...toPoints(run, "min"), ...toPoints(run, "max").reverse()])),
    renderPath("line series-primary", runs, (run) => formatPolyline(toPoints(run, "mean"))),
    renderPath("target-label", targetLabels, (bucket) => `M${scale.getCentre(bucket)},${y(bucket.min)}V${y(bucket.max)}`),
    marks,
  );
}

/** Describes the prediction and the label of the bucket that contains `round`. */
export function describeRound({ predictions, labels }, round, task, clock) {
  const [prediction, label] = [predictions, labels].map((buckets) => findBucket(buckets, round));
  const formatValue = (bucket) =>
    [
      ...listClasses(bucket).map(([name]) => name),
      ...(bucket.targets ?? []).flatMap(({ mean }, index) => (mean === null ? [] : `${task.targets[index]} ${formatNumber(mean)}`)),
    ].join(", ");
  return [
    prediction ? clock.formatSpan(prediction) : `${clock.formatRound(round)} · no prediction`,
    prediction?.unfamiliar && "unfamiliar",
    prediction?.alarm && "alarm",
    prediction && formatValue(prediction) && `predicted ${formatValue(prediction)}`,
    prediction?.confidence && `${formatPercent(prediction.confidence)} confidence`,
    label && `labelled ${formatValue(label)}`,
  ]
    .filter(Boolean)
    .join(" · ");
}
