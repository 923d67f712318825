// The timeline: its view and selection, and the lanes that it shows.

import { $, html, renderIfChanged, setChildren } from "./dom.js";
import { renderFeatureLane, sortFeatures } from "./feature-lane.js";
import { formatCount } from "./format.js";
import { TimeScale, renderTimeAxis } from "./lanes.js";
import { describeRound, renderPredictionLanes } from "./prediction-lanes.js";
import { SpanSelector } from "./span-selector.js";
import { buildQuery, findBucket, listSegments, loadViewData } from "./view-data.js";

/** The lengths of the view: in seconds for a site, and in rounds for a replay. */
const ZOOM_SECONDS = [60, 600, 3600, 6 * 3600, 86400, 7 * 86400, 30 * 86400];
const REPLAY_ZOOM_ROUNDS = [120, 600, 3600, 20_000];
const MIN_VISIBLE_ROUNDS = 10;
const MIN_DEFAULT_ROUNDS = 120;
const DEFAULT_FEATURE_COUNT = 3;
const MAX_FEATURE_COUNT = 24;
/** An unchanged view is loaded again after this time, because slices and labels can arrive late. */
const MAX_DATA_AGE_MS = 3000;
const HINT = "Drag over the plots to select a span.";

function listZoomLevels({ isVirtual, period }) {
  const levels = ZOOM_SECONDS.map((seconds) => Math.max(Math.round(seconds / period), MIN_VISIBLE_ROUNDS));
  return isVirtual ? REPLAY_ZOOM_ROUNDS : [...new Set(levels)];
}

export class Timeline {
  /** The selected span of rounds, or null. */
  selection = null;
  /** The rounds that are drawn. */
  view = null;
  #selector = new SpanSelector($("#strip"), this);
  #visibleRounds = null;
  /** The end of the view, or null while the view follows the current round. */
  #fixedEnd = null;
  #featureCount = DEFAULT_FEATURE_COUNT;
  /** The round whose values are shown, or null. */
  #cursorRound = null;
  #data = { predictions: [] };
  #lastLoad = { key: null, time: 0 };
  #navigationCount = 0;
  #featureLanes = [];
  #scale;
  #status;
  #clock;
  #onSelect;
  #onNavigate;

  constructor({ onSelect, onNavigate }) {
    this.#onSelect = onSelect;
    this.#onNavigate = () => {
      this.#navigationCount++;
      $("#strip").ariaBusy = true;
      onNavigate();
    };
    $("#earlier").onclick = () => this.#scrollTo(this.#getEndRound() - this.#visibleRounds / 2);
    $("#later").onclick = () => this.#scrollTo(this.#getEndRound() + this.#visibleRounds / 2);
    $("#live").onclick = () => this.#scrollTo(Infinity);
    $("#go-to").onchange = ({ target: { value } }) => this.#scrollTo(value ? this.#clock.toRound(new Date(value)) + this.#visibleRounds / 2 : Infinity);
    $("#feature-device").onchange = this.#onNavigate;
    $("#more-features").onclick = () => this.#setFeatureCount(2 * this.#featureCount);
    $("#fewer-features").onclick = () => this.#setFeatureCount(DEFAULT_FEATURE_COUNT);
  }

  get lastPredictedRound() {
    return (this.#data.predictions.at(-1)?.end ?? this.view?.end) - 1;
  }

  async update(status, clock) {
    this.#status = status;
    this.#clock = clock;
    const navigationCount = this.#navigationCount;
    const zoomLevels = listZoomLevels(clock);
    this.#visibleRounds ??= zoomLevels.find((roundCount) => roundCount >= MIN_DEFAULT_ROUNDS) ?? zoomLevels.at(-1);
    this.#renderControls(zoomLevels);
    const view = { start: this.#getEndRound() - this.#visibleRounds, end: this.#getEndRound() };
    const device = $("#feature-device").value;
    const queries = [buildQuery(view, $("#strip").clientWidth), { top: this.#featureCount, ...(device && { device }) }];
    const key = JSON.stringify([queries, status.task, status.labelled_rounds]);
    if (key !== this.#lastLoad.key || performance.now() > this.#lastLoad.time + MAX_DATA_AGE_MS) {
      this.#data = await loadViewData(...queries);
      this.#lastLoad = { key, time: performance.now() };
    }
    // The view must not scroll under the pointer.
    if (!this.#selector.isDragging) this.#render(view);
    $("#strip").ariaBusy = navigationCount !== this.#navigationCount;
  }

  /** Makes the next update load the view again. */
  invalidate() {
    this.#lastLoad.key = null;
  }

  /** Returns whether the loaded predictions have an unfamiliar round in or next to `span`. */
  hasUnfamiliarRound(span) {
    return this.#data.predictions.some(({ start, end, unfamiliar }) => unfamiliar && start < span.end && end > span.start);
  }

  selectSpan(span) {
    this.selection = span;
    this.#renderSelection();
    this.#onSelect();
  }

  selectSegment(round) {
    const { start, end } = findBucket(listSegments(this.#data.predictions), round) ?? { start: round, end: round + 1 };
    this.selectSpan({ start, end });
    this.showRound(round);
  }

  /** Selects `span`, and shows it with some context. `device` limits the plots to that device. */
  revealSpan(span, device = "") {
    $("#feature-device").value = device;
    this.selectSpan(span);
    this.zoomToSpan(span, Math.max(3 * (span.end - span.start), MIN_DEFAULT_ROUNDS));
    $("#timeline").scrollIntoView({ block: "nearest", behavior: "smooth" });
  }

  /** Centres a view of `roundCount` rounds on the span. */
  zoomToSpan({ start, end }, roundCount) {
    this.#visibleRounds = Math.max(Math.ceil(roundCount), MIN_VISIBLE_ROUNDS);
    this.#scrollTo((start + end + this.#visibleRounds) / 2);
  }

  /** Shows the values of `round` in each lane. For null, the lanes show their last values. */
  showRound(round) {
    this.#cursorRound = round;
    for (const lane of this.#featureLanes) lane.showRound(round);
    $("#cursor").hidden = round === null;
    if (round !== null) $("#cursor").style.left = `${this.#scale.x(round + 0.5)}px`;
    const hint = this.#data.isComplete ? HINT : "Older rounds are still being indexed, and are not shown yet.";
    setChildren($("#round-details"), round === null ? hint : describeRound(this.#data, round, this.#status.task, this.#clock));
  }

  #getEndRound() {
    return this.#fixedEnd ?? this.#clock.currentRound;
  }

  #scrollTo(endRound) {
    const end = Math.max(Math.round(endRound), this.#visibleRounds);
    this.#fixedEnd = end < this.#clock.currentRound ? end : null;
    this.#onNavigate();
  }

  #setFeatureCount(count) {
    this.#featureCount = count;
    this.#onNavigate();
  }

  #renderControls(zoomLevels) {
    const renderZoomButton = (roundCount) => {
      const onclick = () => this.zoomToSpan(this.#fixedEnd === null ? { start: Infinity, end: Infinity } : this.view, roundCount);
      return html("button", { value: roundCount, onclick }, this.#clock.formatLength(roundCount));
    };
    renderIfChanged($("#zooms"), zoomLevels, () => zoomLevels.map(renderZoomButton));
    for (const button of $("#zooms").children) button.ariaPressed = Number(button.value) === this.#visibleRounds;
    $("#live").ariaPressed = $("#later").disabled = this.#fixedEnd === null;
    $("#go-to").hidden = this.#clock.isVirtual;
    const select = $("#feature-device");
    const renderOption = (name) => html("option", { value: name, selected: name === select.value && "" }, name || "All devices");
    renderIfChanged(select, ["", ...this.#status.devices.map(({ name }) => name)], (names) => names.map(renderOption));
  }

  #render(view) {
    const { features, featureCount } = this.#data;
    this.view = view;
    this.#scale = new TimeScale(view, $("#strip").clientWidth);
    this.#featureLanes = sortFeatures(features).map((feature) => renderFeatureLane(this.#scale, feature));
    setChildren(
      $("#lanes"),
      renderPredictionLanes(this.#scale, this.#data, this.#status),
      this.#featureLanes.map(({ element }) => element),
      renderTimeAxis(this.#scale, this.#clock),
    );
    setChildren($("#feature-count"), `${features.length} of ${formatCount(featureCount)} features`);
    $("#more-features").hidden = this.#featureCount >= Math.min(featureCount, MAX_FEATURE_COUNT);
    $("#fewer-features").hidden = features.length <= DEFAULT_FEATURE_COUNT;
    this.#renderSelection();
    this.showRound(this.#cursorRound);
  }

  #renderSelection() {
    const { selection, view } = this;
    const highlight = $("#highlight");
    highlight.hidden = !selection || !view || selection.end <= view.start || selection.start >= view.end;
    if (highlight.hidden) return;
    const [left, right] = [selection.start, selection.end].map(this.#scale.x);
    Object.assign(highlight.style, { left: `${left}px`, width: `${right - left}px` });
  }
}
