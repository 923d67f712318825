// The overview of several fleets: one tile for each, with those in trouble first.

import { formatAlertSummary } from "./alerts.js";
import { getFleetUrl, getJson } from "./api.js";
import { renderBadge, renderDot, renderName, renderNote } from "./components.js";
import { $, html, renderIfChanged, setChildren } from "./dom.js";
import { compareNames, formatCount, formatNumber, formatQuantity, sum } from "./format.js";
import { setConnectionState, updateHeader } from "./header.js";

const PAGE_SIZE = 60;
/** The severity of each fleet state, from worst to best. */
const STATE_SEVERITIES = { failed: "bad", alarm: "bad", alert: "warn", degraded: "warn", waiting: "muted", ok: "good" };

const getRank = ({ state }) => Object.keys(STATE_SEVERITIES).indexOf(state);
const formatOmitted = (count) => (count > 0 ? ` and ${formatCount(count)} more` : "");

function renderPrediction({ prediction }) {
  if (!prediction) return html("span", { class: "muted" }, "No prediction");
  if (prediction.unfamiliar) return html("span", { class: "warn" }, "Unfamiliar");
  if (prediction.targets) return renderName(prediction.targets.map(({ name, mean }) => `${name} ${formatNumber(mean)}`).join(", "));
  return html("span", { class: "class" }, renderName(prediction.class), html("span", { class: "muted" }, `${Math.round(100 * prediction.confidence)}%`));
}

function formatDeviceCount({ device_count: total, missing_count: missing }) {
  return `${missing ? `${formatCount(total - missing)} of ` : ""}${formatQuantity(total, "device")}`;
}

function listDetails({ alerts, alert_count, missing_devices, missing_count, device_count, prediction, waiting_for }) {
  const isOutdated = prediction && missing_count === device_count;
  return [
    alert_count > 0 && formatAlertSummary(alerts) + formatOmitted(alert_count - 1),
    missing_count > 0 && `Missing: ${missing_devices.join(", ")}${formatOmitted(missing_count - missing_devices.length)}`,
    isOutdated && `Last prediction: ${new Date(prediction.time).toLocaleString([], { dateStyle: "medium", timeStyle: "short", hourCycle: "h23" })}`,
    waiting_for && `Waiting for ${waiting_for}`,
  ].filter(Boolean);
}

function renderTileContent(fleet) {
  const renderLine = (...children) => html("div", { class: "line-pair" }, children);
  const renderDetail = (text) => html("p", { class: "detail" }, text);
  const heading = renderLine(html("h2", { class: "name" }, fleet.fleet), renderBadge(fleet.state, STATE_SEVERITIES[fleet.state]));
  if (fleet.state === "failed") return [heading, renderDetail(fleet.error)];
  return [heading, renderLine(renderPrediction(fleet), renderNote(formatDeviceCount(fleet))), listDetails(fleet).map(renderDetail)];
}

/** A `query` that names a state selects by state, so that "ok" does not match the name "cooker". */
function matchesQuery({ fleet, state, prediction }, query) {
  if (Object.hasOwn(STATE_SEVERITIES, query)) return state === query;
  return [fleet, prediction?.class].some((text) => text?.toLowerCase().includes(query));
}

export class Overview {
  #fleets = [];
  #tileLimit = PAGE_SIZE;
  /** The visible tiles by fleet name. They are reused, so that an update interrupts no click. */
  #tiles = new Map();
  #stateButtons = new Map();

  constructor() {
    const filter = $("#fleet-filter");
    filter.oninput = () => this.#render();
    for (const state of Object.keys(STATE_SEVERITIES)) {
      const onclick = () => {
        filter.value = filter.value === state ? "" : state;
        this.#render();
      };
      this.#stateButtons.set(state, html("button", { onclick }));
    }
    setChildren($("#state-counts"), [...this.#stateButtons.values()]);
    $("#more-fleets").onclick = () => {
      this.#tileLimit *= 4;
      this.#render();
    };
  }

  /** Returns the number of fleets. */
  async update() {
    const { fleets } = await getJson("fleets");
    this.#fleets = fleets.toSorted((left, right) => getRank(left) - getRank(right) || compareNames(left.fleet, right.fleet));
    const troubleCount = fleets.filter(({ state }) => state !== "ok" && state !== "waiting").length;
    const deviceCount = sum(fleets.map(({ device_count }) => device_count));
    updateHeader({
      name: formatQuantity(fleets.length, "fleet"),
      alertText: troubleCount > 0 && `${formatCount(troubleCount)} in trouble`,
      summaryParts: [formatQuantity(deviceCount, "device")],
    });
    setConnectionState("Live", "good");
    $("#overview").hidden = false;
    this.#render();
    return fleets.length;
  }

  #render() {
    const query = $("#fleet-filter").value.trim().toLowerCase();
    const matches = this.#fleets.filter((fleet) => matchesQuery(fleet, query));
    this.#renderStateCounts(query);
    this.#renderTiles(matches.slice(0, this.#tileLimit));
    setChildren($("#no-fleets"), this.#fleets.length ? "No fleet matches." : "This token reaches no fleet.").hidden = matches.length > 0;
    setChildren($("#more-fleets"), `Show more of ${formatCount(matches.length)}`).hidden = matches.length <= this.#tileLimit;
  }

  #renderStateCounts(query) {
    for (const [state, button] of this.#stateButtons) {
      const count = this.#fleets.filter((fleet) => fleet.state === state).length;
      setChildren(button, renderDot(`var(--${STATE_SEVERITIES[state]})`), `${formatCount(count)} ${state}`);
      Object.assign(button, { ariaPressed: state === query, hidden: !count && state !== query });
    }
  }

  #renderTiles(fleets) {
    const updateTile = (fleet) => {
      const tile = this.#tiles.get(fleet.fleet) ?? html("a", { class: "tile", href: getFleetUrl(fleet.fleet) });
      tile.dataset.severity = STATE_SEVERITIES[fleet.state];
      tile.title = [fleet.fleet, fleet.error, ...fleet.alerts.map(({ reason }) => reason)].filter(Boolean).join("\n");
      return [fleet.fleet, setChildren(tile, renderTileContent(fleet))];
    };
    this.#tiles = new Map(fleets.map(updateTile));
    // A tile loses the focus when it is moved.
    const focusedElement = document.activeElement;
    renderIfChanged($("#fleet-tiles"), [...this.#tiles.keys()], () => [...this.#tiles.values()]);
    if (document.activeElement !== focusedElement) focusedElement.focus({ preventScroll: true });
  }
}
