// The device table: sortable, filterable and paginated. By default unhealthy devices come first.

import { renderBadge, renderBar, renderDot, renderName } from "./components.js";
import { $, html, renderIfChanged, setChildren } from "./dom.js";
import { compareNames, formatBytes, formatCount, formatDuration, formatPercent, formatShortNumber } from "./format.js";
import { countSlices } from "./traffic.js";

const PAGE_SIZE = 12;
const MAX_LISTED_FEATURES = 4;
const VALUE_TOOLTIP = "The accuracy that is lost, or the error that is added, without this device";
/** The severity of each device state, from worst to best. */
const STATE_SEVERITIES = { absent: "bad", garbage: "warn", stuck: "warn", incomplete: "warn", present: "good" };

function getState({ present, fault, missing_features }) {
  if (!present) return "absent";
  return fault ?? (missing_features?.length ? "incomplete" : "present");
}

function formatState(device) {
  const state = getState(device);
  if (state !== "incomplete") return state;
  const omittedCount = device.missing_features.length - MAX_LISTED_FEATURES;
  const names = device.missing_features.slice(0, MAX_LISTED_FEATURES).join(", ");
  return `no value for ${names}${omittedCount > 0 ? ` and ${omittedCount} more` : ""}`;
}

const getSentFraction = (device) => Math.min(countSlices(device) / Math.max(device.rounds, 1), 1);

function formatClockSkew({ clock_skew: skew }) {
  return formatDuration(skew === null ? null : Math.round(1000 * skew) / 1000 || 0).replace(/^(?=[1-9])/, "+");
}

function formatValue({ value }) {
  if (Number.isFinite(value?.accuracy_loss)) return `${(100 * value.accuracy_loss).toFixed(1)} points`;
  return formatShortNumber(value?.mae_increase);
}

/** Rows are sorted by descending `getSortKey`, then by name. */
const COLUMNS = [
  { title: "Device", getSortKey: () => 0, renderCell: (device) => renderName(device.name) },
  {
    title: "State",
    getSortKey: (device) => -Object.keys(STATE_SEVERITIES).indexOf(getState(device)),
    renderCell: (device) => html("span", { class: "class" }, renderDot(`var(--${STATE_SEVERITIES[getState(device)]})`), formatState(device)),
  },
  {
    title: "Slices sent",
    getSortKey: getSentFraction,
    renderCell: (device) => html("span", { class: "fraction" }, renderBar(getSentFraction(device)), formatPercent(getSentFraction(device))),
  },
  { title: "Bytes", getSortKey: (device) => device.wire_bytes, renderCell: (device) => formatBytes(device.wire_bytes) },
  { title: "Messages", getSortKey: (device) => device.messages, renderCell: (device) => formatCount(device.messages) },
  { title: "Value", tooltip: VALUE_TOOLTIP, getSortKey: ({ value }) => value?.accuracy_loss ?? value?.mae_increase ?? 0, renderCell: formatValue },
  { title: "Clock skew", getSortKey: (device) => Math.abs(device.clock_skew), renderCell: formatClockSkew },
  { title: "Backlog", getSortKey: (device) => device.backlog, renderCell: (device) => formatCount(device.backlog) },
  { title: "Model", getSortKey: (device) => -device.model_version, renderCell: (device) => formatCount(device.model_version) },
];

function renderRow(device) {
  const [nameColumn, ...dataColumns] = COLUMNS;
  const dataCells = dataColumns.map(({ title, renderCell }) => html("td", { "data-title": title }, renderCell(device)));
  return html("tr", {}, html("th", { scope: "row" }, nameColumn.renderCell(device)), dataCells);
}

export class DeviceTable {
  #devices = [];
  #sortColumn = COLUMNS[1];
  #rowLimit = PAGE_SIZE;
  #headerRow = html("tr");
  #body = html("tbody");

  constructor() {
    setChildren($("#devices table"), html("thead", {}, this.#headerRow), this.#body);
    $("#filter").oninput = () => this.#render();
    $("#more").onclick = () => {
      this.#rowLimit *= 4;
      this.#render();
    };
  }

  update({ devices }) {
    this.#devices = devices;
    this.#render();
  }

  #renderColumnHeader(column) {
    const onclick = () => {
      this.#sortColumn = column;
      this.#render();
    };
    return html("th", { scope: "col", "aria-sort": column === this.#sortColumn && "other" }, html("button", { onclick, title: column.tooltip }, column.title));
  }

  #render() {
    const renderStateCount = ([state, severity]) => {
      const count = this.#devices.filter((device) => getState(device) === state).length;
      return count > 0 && renderBadge(`${formatCount(count)} ${state}`, severity);
    };
    setChildren($("#presence"), Object.entries(STATE_SEVERITIES).toReversed().map(renderStateCount));

    const query = $("#filter").value.trim().toLowerCase();
    const { getSortKey, title } = this.#sortColumn;
    const matches = this.#devices
      .filter((device) => device.name.toLowerCase().includes(query) || getState(device) === query)
      .sort((left, right) => getSortKey(right) - getSortKey(left) || compareNames(left.name, right.name));
    const emptyMessage = this.#devices.length ? "No device matches." : "No device has connected yet.";
    const emptyRow = html("tr", {}, html("td", { class: "empty", colspan: COLUMNS.length }, emptyMessage));
    renderIfChanged(this.#headerRow, title, () => COLUMNS.map((column) => this.#renderColumnHeader(column)));
    setChildren(this.#body, matches.length ? matches.slice(0, this.#rowLimit).map(renderRow) : emptyRow);
    $("#filter").hidden = this.#devices.length <= PAGE_SIZE && !query;
    setChildren($("#more"), `Show more of ${formatCount(matches.length)}`).hidden = matches.length <= this.#rowLimit;
  }
}
