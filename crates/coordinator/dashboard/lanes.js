// The parts that all lanes of the timeline share, and its time axis.

import { computeTicks, createScale, renderSvg, renderText } from "./chart.js";
import { html, svg } from "./dom.js";
import { formatAxisNumber } from "./format.js";

const AXIS_HEIGHT = 20;
/** Only the first and the last tick are labelled. More ticks make them fit the values more closely. */
const VALUE_TICK_COUNT = 8;
const MIN_TICK_PIXELS = 76;
const TICK_STEP_SECONDS = [1, 2, 5, 10, 15, 30, 60, 120, 300, 600, 900, 1800, 3600, 7200, 10800, 21600, 43200, 86400];
/** The minimum size of a mark, so that one round is visible at any zoom level. */
export const MIN_MARK_PIXELS = 3;

/** Maps the rounds of `view` to horizontal pixels. */
export class TimeScale {
  constructor(view, width) {
    this.view = view;
    this.width = width;
    this.x = (round) => Math.max(0, Math.min(createScale([view.start, view.end], [0, width])(round), width));
  }

  getCentre({ start, end }) {
    return this.x((start + end) / 2);
  }

  /** Returns the SVG path data of a rectangle over `span`. */
  formatRectangle({ start, end }, top, height, minWidth = 0) {
    const length = Math.max(this.x(end) - this.x(start), minWidth);
    return `M${Math.min(this.x(start), this.width - length)},${top}h${length}v${height}h${-length}z`;
  }
}

export const renderPath = (cssClass, items, formatItem, style) => svg("path", { class: cssClass, style, d: items.map(formatItem).join("") });

export function renderLane({ width }, height, heading, ...shapes) {
  const background = svg("rect", { class: "lane-background", width, height, rx: 3 });
  return html("div", { class: "lane" }, heading && html("header", {}, heading), renderSvg(width, height, background, shapes));
}

/** Returns the vertical scale `y` of a lane that shows `values`, and its `axis` labels. */
export function buildValueAxis(values, height) {
  const ticks = computeTicks(values, VALUE_TICK_COUNT);
  const y = createScale([ticks[0], ticks.at(-1)], [height - 3, 3]);
  const step = ticks[1] - ticks[0];
  return { y, axis: [ticks[0], ticks.at(-1)].map((tick, index) => renderText(-6, index ? 10 : height - 1, formatAxisNumber(tick, step), "end")) };
}

export function renderTimeAxis({ x, width, view }, clock) {
  const minStep = ((view.end - view.start) * MIN_TICK_PIXELS) / width;
  const roundSteps = [1, 2, 5, 10].map((factor) => factor * 10 ** Math.max(Math.floor(Math.log10(minStep)), 0));
  const steps = clock.isVirtual ? roundSteps : TICK_STEP_SECONDS.map((seconds) => seconds / clock.period);
  const step = steps.find((step) => step >= minStep) ?? steps.at(-1) * Math.ceil(minStep / steps.at(-1));
  const origin = clock.findTickOrigin();
  const ticks = [];
  for (let round = origin + Math.ceil((Math.max(view.start, 0) - origin) / step) * step; round < view.end; round += step) ticks.push(round);
  const renderTick = (round) => [svg("path", { class: "tick", d: `M${x(round)},0v4` }), renderText(x(round), 16, clock.formatTick(round, step), "middle")];
  return renderSvg(width, AXIS_HEIGHT, ticks.filter((round) => x(round) < width - MIN_TICK_PIXELS / 3).map(renderTick));
}
