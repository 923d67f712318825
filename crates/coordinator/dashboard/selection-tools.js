// The controls that show, edit, zoom to and recall the selected span.

import { postJson } from "./api.js";
import { $, showToast } from "./dom.js";
import { formatQuantity } from "./format.js";

/** The length of the view after a zoom to the selection, relative to the selection. */
const ZOOM_FACTOR = 1.5;

/** Formats `date` as the value of a `datetime-local` input. */
const formatLocalTime = (date) => new Date(date - date.getTimezoneOffset() * 60_000).toISOString().slice(0, 19);

export class SelectionTools {
  #timeline;
  #clock;
  #form = $("#span-form");

  constructor({ timeline }) {
    this.#timeline = timeline;
    $("#selection").onclick = () => timeline.selectSpan(null);
    $("#zoom-selection").onclick = () => timeline.zoomToSpan(timeline.selection, ZOOM_FACTOR * (timeline.selection.end - timeline.selection.start));
    $("#recall").onclick = () => this.#recallSelection();
    $("#edit-span").onclick = () => this.#toggleForm();
    this.#form.onsubmit = (event) => {
      event.preventDefault();
      const [start, end] = ["from", "to"].map((name) => this.#clock.toRound(new Date(this.#form.elements[name].value)));
      if (start >= end) return showToast("Not selected: the end must be after the start.", "bad");
      timeline.revealSpan({ start, end }, $("#feature-device").value);
    };
  }

  update(clock) {
    this.#clock = clock;
    this.#render();
  }

  handleSelect() {
    this.#form.hidden = true;
    this.#render();
  }

  #render() {
    const { selection } = this.#timeline;
    $("#selection").hidden = $("#zoom-selection").hidden = !selection;
    $("#recall").hidden = $("#clear-labels").hidden = !selection || this.#clock.isVirtual;
    $("#edit-span").hidden = this.#clock.isVirtual;
    $("#edit-span").ariaExpanded = !this.#form.hidden;
    if (selection) $("#selection span").textContent = this.#clock.formatSpan(selection);
  }

  #toggleForm() {
    const { start, end } = this.#timeline.selection ?? this.#timeline.view;
    const { from, to } = this.#form.elements;
    [from.value, to.value] = [start, end].map((round) => formatLocalTime(this.#clock.toDate(round)));
    this.#form.hidden = !this.#form.hidden;
    this.#render();
    from.focus();
  }

  async #recallSelection() {
    try {
      const { rounds } = await postJson("recall", { rounds: this.#timeline.selection });
      showToast(`Requested ${formatQuantity(rounds.end - rounds.start, "round")} from the devices. The plots fill in as they reply.`, "good");
    } catch (error) {
      showToast(`Not recalled: ${error.message}`, "bad");
    }
  }
}
