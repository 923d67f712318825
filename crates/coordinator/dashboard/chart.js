// SVG scales, axes and line charts. Coordinates are CSS pixels.

import { html, svg } from "./dom.js";

const HEIGHT = 116;
const MARGIN = { left: 38, top: 6, bottom: 18 };

/** Returns the linear function that maps the interval `[domainStart, domainEnd]` to `[rangeStart, rangeEnd]`. */
export const createScale = ([domainStart, domainEnd], [rangeStart, rangeEnd]) => (value) =>
  rangeStart + ((value - domainStart) / (domainEnd - domainStart || 1)) * (rangeEnd - rangeStart);

/** Returns the SVG path data of a polyline through `points`, each `[x, y]`. */
export const formatPolyline = (points) => `M${points.map((point) => point.map((coordinate) => coordinate.toFixed(1))).join("L")}`;

export const renderSvg = (width, height, ...children) => svg("svg", { viewBox: `0 0 ${width} ${height}`, height }, children);

export const renderText = (x, y, text, anchor = "start") => svg("text", { x, y, "text-anchor": anchor }, text);

/** Returns about `tickCount` evenly spaced ticks whose range contains all `values`. */
export function computeTicks(values, tickCount = 3) {
  const [min, max] = [Math.min(...values), Math.max(...values)];
  const minStep = (max - min || Math.abs(max) / 10 || 1) / tickCount;
  const magnitude = 10 ** Math.floor(Math.log10(minStep));
  const step = magnitude * [1, 2, 5, 10].find((factor) => factor * magnitude >= minStep);
  const lastIndex = Math.ceil(max / step - 1e-9);
  const firstIndex = Math.min(Math.floor(min / step + 1e-9), lastIndex - 1);
  return Array.from({ length: lastIndex - firstIndex + 1 }, (_, index) => (firstIndex + index) * step);
}

/** Renders `series`, each with a `name`, a `cssClass` and `points` of `{ round, value }`, and a legend. */
export function renderLineChart({ series, width, clock, formatValue, includedValues = [] }) {
  const allPoints = series.flatMap(({ points }) => points);
  const [firstRound, lastRound] = [allPoints[0].round, allPoints.at(-1).round];
  const ticks = computeTicks([...includedValues, ...allPoints.map(({ value }) => value)]);
  const x = createScale([firstRound, lastRound], [MARGIN.left, width - 3]);
  const y = createScale([ticks[0], ticks.at(-1)], [HEIGHT - MARGIN.bottom, MARGIN.top]);
  const renderGridLine = (tick) => [
    svg("path", { class: "grid-line", d: `M${MARGIN.left},${y(tick)}H${width}` }),
    renderText(MARGIN.left - 6, y(tick) + 4, formatValue(tick), "end"),
  ];
  const renderSeries = ({ cssClass, points }) =>
    svg("path", { class: `line ${cssClass}`, d: formatPolyline(points.map(({ round, value }) => [x(round), y(value)])) });
  const stepRounds = (lastRound - firstRound) / 4;
  return [
    renderSvg(
      width,
      HEIGHT,
      ticks.map(renderGridLine),
      series.toReversed().map(renderSeries),
      renderText(MARGIN.left, HEIGHT - 2, clock.formatTick(firstRound, stepRounds)),
      renderText(width, HEIGHT - 2, clock.formatTick(lastRound, stepRounds), "end"),
    ),
    html("footer", { class: "legend" }, series.map(({ name, cssClass }) => html("span", { class: cssClass }, name))),
  ];
}
