// The controls that label the selected span, and the list of spans that the coordinator requests labels for.

import { getJson, postJson } from "./api.js";
import { renderBadge, renderClass, renderPlaceholder } from "./components.js";
import { $, html, renderIfChanged, showToast } from "./dom.js";
import { formatCount, formatQuantity } from "./format.js";

/** Without a selection, a label applies to one of these numbers of most recent rounds. */
const RECENT_ROUND_COUNTS = [10, 60, 600];
const REASON_NAMES = { doubt: "uncertain" };

export class LabelEditor {
  #timeline;
  #onChange;
  #status;
  #clock;
  /** Whether the list of requests must be rendered even if the pointer is over it. */
  #isRequestListStale = true;
  /** Whether the coordinator found unfamiliar rounds in the span, which may be outside the view. */
  #isSpanUnfamiliar = false;
  /** Whether the user has asked for the known classes although the span is unfamiliar. */
  #areClassesRequested = false;

  constructor({ timeline, onChange }) {
    this.#timeline = timeline;
    this.#onChange = onChange;
    $("#recent").onchange = () => this.handleSelect();
    $("#show-classes").onclick = () => {
      this.#areClassesRequested = true;
      this.renderChoices();
      $("#choices button").focus();
    };
    $("#clear-labels").onclick = () => this.#labelSelection({ clear: true });
    $("#label-form").onsubmit = async (event) => {
      event.preventDefault();
      const { targets } = this.#status.task;
      const entries = [...new FormData(event.target)].filter(([, text]) => text.trim());
      const target = Object.fromEntries(entries.map(([index, text]) => [targets[index], Number(text)]));
      const value = targets.length ? { target } : { label: entries[0]?.[1] ?? "" };
      if (await this.#labelSelection(value)) event.target.reset();
    };
  }

  update(status, clock) {
    this.#status = status;
    this.#clock = clock;
    const { task } = status;
    const renderClassButton = (label) => html("button", { onclick: () => this.#labelWithKnownClass(label) }, renderClass(label, task));
    const renderRecentOption = (roundCount) => html("option", { value: roundCount }, `the last ${clock.formatLength(roundCount)}`);
    renderIfChanged($("#recent"), RECENT_ROUND_COUNTS, (roundCounts) => roundCounts.map(renderRecentOption));
    renderIfChanged($("#choices"), task.classes, (classes) => classes.map(renderClassButton));
    renderIfChanged($("#label-form"), task.targets, renderFormFields);
    this.renderChoices();
    // If the list changed under the pointer, a click could label the wrong span.
    const isUnderPointer = $("#wanted ul").matches(matchMedia("(hover)").matches ? ":hover" : ":active");
    if (this.#isRequestListStale || !isUnderPointer) this.#renderRequestList();
  }

  handleSelect() {
    this.#isSpanUnfamiliar = this.#areClassesRequested = false;
    this.renderChoices();
  }

  /** For an unfamiliar span, the known classes take a second click. */
  renderChoices() {
    const { prediction, task } = this.#status;
    const span = this.#getSpan();
    const isUnfamiliar = this.#isSpanUnfamiliar || this.#timeline.hasUnfamiliarRound(span) || (prediction?.unfamiliar && span.end > prediction.round);
    $("#recent").hidden = Boolean(this.#timeline.selection);
    $("#unfamiliar-note").hidden = !isUnfamiliar || !task.classes.length;
    $("#choices").hidden = isUnfamiliar && !this.#areClassesRequested;
    $("#show-classes").hidden = !$("#choices").hidden || !task.classes.length;
    // A request for the classes applies to one unfamiliar span, and not to a later one.
    this.#areClassesRequested &&= Boolean(isUnfamiliar);
  }

  #renderRequestList() {
    const { wanted: requests, task } = this.#status;
    const renderRequest = ({ rounds, reason, guess: predictedClass }) => {
      const revealAction = { title: `Show ${this.#clock.formatSpan(rounds)}`, onclick: () => this.#timeline.revealSpan(rounds) };
      const confirmAction = { title: "Confirm the predicted class", onclick: () => this.#postLabel(rounds, { label: predictedClass }) };
      return html(
        "li",
        {},
        html("button", { class: "time", ...revealAction }, this.#clock.formatRound(rounds.start)),
        renderBadge(REASON_NAMES[reason] ?? reason, reason === "unfamiliar" ? "warn" : ""),
        predictedClass && reason !== "unfamiliar"
          ? html("button", { class: "guess", ...confirmAction }, renderClass(predictedClass, task), "✓")
          : html("button", revealAction, "Label…"),
      );
    };
    renderIfChanged($("#wanted ul"), requests, () => (requests.length ? requests.map(renderRequest) : html("li", {}, renderPlaceholder("No open requests."))));
    this.#isRequestListStale = false;
  }

  #getSpan() {
    const end = this.#status.clock.round;
    return this.#timeline.selection ?? { start: Math.max(end - $("#recent").value, 0), end };
  }

  /** Stores `label`, unless the span turns out to be unfamiliar and the user has not been told. */
  async #labelWithKnownClass(label) {
    const rounds = this.#getSpan();
    if (!this.#areClassesRequested) {
      try {
        const { predictions } = await getJson("summary", { ...rounds, step: rounds.end - rounds.start });
        this.#isSpanUnfamiliar = predictions.some(({ unfamiliar }) => unfamiliar);
      } catch (error) {
        return showToast(`Not stored: ${error.message}`, "bad");
      }
      if (this.#isSpanUnfamiliar) return this.renderChoices();
    }
    await this.#labelSelection({ label }, rounds);
  }

  async #labelSelection(value, rounds = this.#getSpan()) {
    const isStored = await this.#postLabel(rounds, value);
    if (isStored) this.#timeline.selectSpan(null);
    return isStored;
  }

  /** `value` has the key `label`, `target` or `clear`. Returns whether the request succeeded. */
  async #postLabel(rounds, value) {
    try {
      const response = await postJson("labels", { rounds, ...value });
      const notes = value.clear ? [] : listLabelNotes(response);
      const summary = value.clear
        ? `Cleared ${formatQuantity(response.cleared, "label")}.`
        : `Labelled ${formatQuantity(response.rounds, "round")}${value.label ? ` as ${value.label}` : ""}.`;
      showToast([summary, ...notes].join(" "), notes.length ? "warn" : "good");
    } catch (error) {
      showToast(`Not stored: ${error.message}`, "bad");
      return false;
    }
    this.#isRequestListStale = true;
    this.#onChange();
    return true;
  }
}

const listLabelNotes = ({ overwritten, unreported, new_classes }) =>
  [
    new_classes.length && "Created a new class.",
    overwritten && `Overwrote a different label in ${formatQuantity(overwritten, "round")}.`,
    unreported && `No data for ${formatCount(unreported)} of the rounds.`,
  ].filter(Boolean);

function renderFormFields(targets) {
  const renderInput = (name, caption, attributes) =>
    html("input", { name, placeholder: caption, "aria-label": caption, autocomplete: "off", ...attributes });
  const renderTargetInput = (target, index) => renderInput(index, target, { type: "number", step: "any" });
  return [
    targets.length ? targets.map(renderTargetInput) : renderInput("label", "A new class", { required: "" }),
    html("button", { class: "primary" }, "Save"),
  ];
}
