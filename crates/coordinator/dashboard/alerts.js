// The banners of the open alerts, and the list of earlier ones.

import { getJson } from "./api.js";
import { renderDot, renderName, renderPlaceholder } from "./components.js";
import { $, html, renderIfChanged, setChildren } from "./dom.js";
import { formatCount } from "./format.js";

const MAX_BANNERS = 3;
const HISTORY_LENGTH = 30;
/** An alert can be raised and cleared between two polls, so the list is also loaded at this interval. */
const HISTORY_INTERVAL_MS = 10_000;
/** From most to least urgent. */
const KINDS = {
  alarm: { severity: "bad", formatTitle: (alert) => `Alarm: ${alert.class}` },
  unfamiliar: { severity: "warn", formatTitle: ({ device }) => (device ? `Unfamiliar readings on ${device}` : "Unfamiliar readings") },
  device_lost: { severity: "bad", isAboutDevice: true, formatTitle: ({ device }) => `Device lost: ${device}` },
  sensor_fault: { severity: "warn", isAboutDevice: true, formatTitle: ({ device }) => `Sensor fault on ${device}` },
};

const formatTitle = (alert) => KINDS[alert.kind].formatTitle(alert);

function sortByUrgency(alerts) {
  const getRank = ({ kind }) => Object.keys(KINDS).indexOf(kind);
  return alerts.toSorted((left, right) => getRank(left) - getRank(right) || right.id - left.id);
}

/** Returns the title of the most urgent of `alerts`, or undefined. */
export const formatAlertSummary = (alerts) => sortByUrgency(alerts).map(formatTitle)[0];

export class AlertPanel {
  #timeline;
  #clock;
  #openRound;
  #history = { key: null, time: 0, alerts: [] };
  #isExpanded = false;

  constructor({ timeline, onChange }) {
    this.#timeline = timeline;
    $("#more-alerts").onclick = () => {
      this.#isExpanded = !this.#isExpanded;
      onChange();
    };
  }

  async update({ alerts, clock: { open_round } }, clock) {
    this.#clock = clock;
    this.#openRound = open_round ?? clock.currentRound;
    this.#renderBanners(alerts);
    const key = alerts.map(({ id }) => id).join();
    if (key !== this.#history.key || performance.now() > this.#history.time + HISTORY_INTERVAL_MS) {
      this.#history = { key, alerts: await getJson("alerts", { limit: HISTORY_LENGTH }), time: performance.now() };
    }
    renderIfChanged($("#alert-history ul"), this.#history.alerts.filter(({ end }) => end), (cleared) =>
      cleared.length ? cleared.map((alert) => this.#renderHistoryItem(alert)) : html("li", {}, renderPlaceholder("None.")),
    );
  }

  #getSpan({ start_round: start, end_round: end }) {
    return { start, end: Math.max(end ?? this.#openRound, start + 1) };
  }

  #revealAlert(alert) {
    this.#timeline.revealSpan(this.#getSpan(alert), KINDS[alert.kind].isAboutDevice ? alert.device : "");
  }

  #renderBanners(alerts) {
    const shown = sortByUrgency(alerts).slice(0, this.#isExpanded ? Infinity : MAX_BANNERS);
    const renderBanner = (alert) =>
      html(
        "li",
        { class: `banner ${KINDS[alert.kind].severity}` },
        html("div", {}, html("h2", {}, formatTitle(alert)), html("p", { class: "reason" }, alert.reason)),
        html("span", { class: "since", "aria-hidden": "true" }),
        html("button", { onclick: () => this.#revealAlert(alert) }, "Show"),
      );
    renderIfChanged($("#alerts ul"), shown, () => shown.map(renderBanner));
    $("#alerts").querySelectorAll(".since").forEach((element, index) => {
      const start = shown[index].start_round;
      setChildren(element, `since ${this.#clock.formatRound(start)} · ${this.#clock.formatWholeLength(this.#clock.currentRound - start)}`);
    });
    $("#alerts").hidden = !alerts.length;
    setChildren($("#more-alerts"), this.#isExpanded ? "Show fewer" : `Show all ${formatCount(alerts.length)} open alerts`).hidden = alerts.length <= MAX_BANNERS;
  }

  #renderHistoryItem(alert) {
    const { start, end } = this.#getSpan(alert);
    return html(
      "li",
      {},
      html(
        "button",
        { class: "entry", title: alert.reason, onclick: () => this.#revealAlert(alert) },
        html("span", { class: "class" }, renderDot(`var(--${KINDS[alert.kind].severity})`), renderName(formatTitle(alert))),
        html("span", { class: "muted small" }, `${this.#clock.formatRound(start)}, for ${this.#clock.formatWholeLength(end - start)}`),
        html("span", { class: "muted small name" }, alert.reason),
      ),
    );
  }
}
