// The page of one fleet: loads its status and updates each card.

import { AlertPanel, formatAlertSummary } from "./alerts.js";
import { getJson } from "./api.js";
import { ClassCard } from "./classes.js";
import { DeviceTable } from "./devices.js";
import { $, html, renderIfChanged, setChildren } from "./dom.js";
import { RoundClock, formatCount, formatQuantity, sum } from "./format.js";
import { setConnectionState, updateHeader } from "./header.js";
import { LabelEditor } from "./labels.js";
import { updateMetrics } from "./metrics.js";
import { updatePrediction } from "./prediction.js";
import { SelectionTools } from "./selection-tools.js";
import { Timeline } from "./timeline.js";
import { updateTraffic } from "./traffic.js";

export class FleetPage {
  #timeline;
  #selectionTools;
  #labelEditor;
  #alertPanel;
  #classCard;
  #deviceTable = new DeviceTable();
  #trend = { scoredCount: null, points: [] };

  constructor({ requestUpdate }) {
    const onSelect = () => {
      this.#selectionTools.handleSelect();
      this.#labelEditor.handleSelect();
    };
    const timeline = new Timeline({ onSelect, onNavigate: requestUpdate });
    const onChange = () => {
      timeline.invalidate();
      requestUpdate();
    };
    this.#timeline = timeline;
    this.#selectionTools = new SelectionTools({ timeline });
    this.#labelEditor = new LabelEditor({ timeline, onChange });
    this.#alertPanel = new AlertPanel({ timeline, onChange });
    this.#classCard = new ClassCard({ onChange });
  }

  /** Returns the number of devices. */
  async update() {
    const status = await getJson("status");
    if (status.scored !== this.#trend.scoredCount) this.#trend = { scoredCount: status.scored, points: await getJson("trend") };
    const clock = new RoundClock(status);
    $("main").hidden = false;
    updateSummary(status);
    updateNotice(status);
    updatePrediction(status, clock);
    updateTraffic(status);
    updateMetrics(status, this.#trend.points, clock);
    updateDropCounts(status);
    this.#deviceTable.update(status);
    this.#classCard.update(status);
    this.#labelEditor.update(status, clock);
    this.#selectionTools.update(clock);
    await Promise.all([this.#alertPanel.update(status, clock), this.#timeline.update(status, clock)]);
    this.#labelEditor.renderChoices();
    return status.devices.length;
  }
}

function updateSummary({ fleet, policy, model_version, labelled_rounds, replay, alerts }) {
  const summaryParts = [policy, model_version && `model ${formatCount(model_version)}`, formatQuantity(labelled_rounds, "labelled round")];
  updateHeader({ name: fleet, alertText: formatAlertSummary(alerts), summaryParts });
  if (replay === "over") setConnectionState("Replay finished", "");
  else setConnectionState(replay ? "Replay" : "Live", "good");
}

function formatNotice({ replay, waiting_for, unlearned_alarms }) {
  if (replay === "over") return "The replay has reached the end of the table.";
  if (waiting_for) return `There is no model yet. Waiting for ${waiting_for}.`;
  return unlearned_alarms.length ? `These alarms cannot trigger until an example is labelled: ${unlearned_alarms.join(", ")}.` : null;
}

function updateNotice(status) {
  const notice = formatNotice(status);
  renderIfChanged($("#notice"), notice, () => notice);
  $("#notice").hidden = !notice;
}

function updateDropCounts({ dropped }) {
  const totalCount = sum(Object.values(dropped));
  $("#dropped").hidden = !totalCount;
  setChildren($("#dropped summary"), `${formatCount(totalCount)} dropped`);
  setChildren($("#dropped ul"), Object.entries(dropped).map(([reason, count]) => html("li", {}, `${formatCount(count)} × ${reason}`)));
}
