// The entry point: signs in, and polls for the overview or for the page of one fleet.

import * as api from "./api.js";
import { $, setChildren } from "./dom.js";
import { FleetPage } from "./fleet-page.js";
import { setConnectionState } from "./header.js";
import { Overview } from "./overview.js";

/** The size of a response grows with `itemCount`, its number of devices or fleets, so large ones are polled less often. */
const getPollIntervalMs = (itemCount) => 1000 + 3 * itemCount;

/** Ends the current poll interval. During an update, it skips the next interval. */
let requestUpdate = () => {};

const fleetPage = new FleetPage({ requestUpdate: () => requestUpdate() });
const overview = new Overview();
/** It is selected once for each token, so that a new fleet does not replace the page that is in use. */
let view = null;

async function selectView() {
  const isSingleFleet = api.selectedFleet || (await api.getJson("fleets")).fleets.length === 1;
  return isSingleFleet ? fleetPage : overview;
}

function resetView() {
  view = null;
  for (const selector of ["main", "#overview", "#error", "#link"]) $(selector).hidden = true;
}

function setSignedIn(isSignedIn) {
  $("#sign-in").hidden = isSignedIn;
  for (const selector of ["#fleet", "#summary", "#sign-out"]) $(selector).hidden = !isSignedIn;
  $("#all-fleets").hidden = !(isSignedIn && api.selectedFleet);
  if (!isSignedIn) resetView();
}

function handleError(error) {
  console.warn(error);
  if (error instanceof api.UnauthorisedError) {
    api.deleteToken();
    setSignedIn(false);
    setChildren($("#refusal"), `Sign-in failed: ${error.message}.`);
  } else if (error instanceof api.ResponseError) {
    setConnectionState("Unavailable", "bad", error.message);
  } else {
    setConnectionState("Offline", "bad", "The coordinator is not responding. The page shows its last known state.");
  }
}

$("#sign-in").onsubmit = (event) => {
  event.preventDefault();
  api.saveToken(event.target.token.value.trim());
  event.target.reset();
  requestUpdate();
};
$("#sign-out").onclick = () => {
  api.deleteToken();
  location.reload();
};
for (const eventName of ["hashchange", "resize", "visibilitychange"]) addEventListener(eventName, () => requestUpdate());
setChildren($("#fleet"), api.selectedFleet);

for (let itemCount = 0; ; ) {
  const updateRequested = new Promise((resolve) => (requestUpdate = resolve));
  if (api.saveTokenFromUrl()) resetView();
  setSignedIn(api.hasToken());
  try {
    if (api.hasToken() && !document.hidden) itemCount = await (view ??= await selectView()).update();
  } catch (error) {
    handleError(error);
  }
  await Promise.race([updateRequested, new Promise((resolve) => setTimeout(resolve, getPollIntervalMs(itemCount)))]);
}
