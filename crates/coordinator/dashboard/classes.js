// The table of per-class metrics, and the form that renames, merges and deletes classes.

import { postJson } from "./api.js";
import { renderClass } from "./components.js";
import { $, html, renderIfChanged, showToast } from "./dom.js";
import { formatCount, formatPercent, formatQuantity } from "./format.js";

const COLUMN_TITLES = ["Class", "Rounds", "Recall", "Precision", "Events missed", "False alarms", "Delay, rounds"];

export class ClassCard {
  #form = $("#class-form");
  #classes = [];
  #onChange;

  constructor({ onChange }) {
    this.#onChange = onChange;
    this.#form.onsubmit = (event) => {
      event.preventDefault();
      this.#renameOrMergeClass(this.#form.elements.source.value, this.#form.elements.destination.value.trim());
    };
    $("#delete-class").onclick = () => this.#deleteClass(this.#form.elements.source.value);
  }

  update({ classes, events, task, replay }) {
    this.#classes = task.classes;
    $("#classes").hidden = !task.classes.length;
    this.#form.hidden = Boolean(replay);
    const rows = task.classes.map((name) => ({ name, cells: formatCells(classes[name] ?? {}, events[name] ?? {}) }));
    const renderRow = ({ name, cells }) =>
      html("tr", {}, html("th", { scope: "row" }, renderClass(name, task)), cells.map((cell, index) => html("td", { "data-title": COLUMN_TITLES[index + 1] }, cell)));
    renderIfChanged($("#classes table"), rows, () => [
      html("thead", {}, html("tr", {}, COLUMN_TITLES.map((title) => html("th", { scope: "col" }, title)))),
      html("tbody", {}, rows.map(renderRow)),
    ]);
    const select = this.#form.elements.source;
    const renderOption = (name) => html("option", { value: name, selected: name === select.value && "" }, name);
    renderIfChanged(select, task.classes, (names) => names.map(renderOption));
  }

  #renameOrMergeClass(from, to) {
    const into = this.#classes.find((name) => name !== from && name.toLowerCase() === to.toLowerCase());
    if (!into) this.#sendEdit("rename", { from, to }, `Renamed ${from} to ${to}`);
    else if (confirm(`Merge ${from} into ${into}? This cannot be undone.`)) this.#sendEdit("merge", { from, into }, `Merged ${from} into ${into}`);
  }

  #deleteClass(name) {
    if (confirm(`Delete ${name} and all its labels? This cannot be undone.`)) this.#sendEdit("delete", { class: name }, `Deleted ${name}`);
  }

  async #sendEdit(operation, body, successMessage) {
    try {
      const { rounds } = await postJson(`classes/${operation}`, body);
      showToast(`${successMessage}: ${formatQuantity(rounds, "labelled round")}.`, "good");
      this.#form.elements.destination.value = "";
      this.#onChange();
    } catch (error) {
      showToast(`Not changed: ${error.message}`, "bad");
    }
  }
}

const formatCells = ({ labelled, predicted, right: correct }, { missed, events, false_alarms, delay_rounds }) => [
  formatCount(labelled),
  formatPercent(correct / labelled),
  formatPercent(correct / predicted),
  events ? `${formatCount(missed)} of ${formatCount(events)}` : "–",
  formatCount(false_alarms),
  delay_rounds?.toFixed(1) ?? "–",
];
