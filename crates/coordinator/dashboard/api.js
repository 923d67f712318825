// The client of the coordinator's HTTP API, and the storage of its bearer token.

const TOKEN_KEY = "reticent-token";
const REQUEST_TIMEOUT_MS = 15_000;
/** A command that changes many labels is answered only when all of them are stored. */
const COMMAND_TIMEOUT_MS = 300_000;

/** The fleet that the page's URL names, or null. */
export const selectedFleet = new URLSearchParams(location.search).get("fleet") || null;
export const getFleetUrl = (fleet) => `?${new URLSearchParams({ fleet })}`;
const pathPrefix = selectedFleet ? `fleets/${encodeURIComponent(selectedFleet)}/` : "";

export class UnauthorisedError extends Error {}
/** The coordinator responded with an error. The message is its cause. */
export class ResponseError extends Error {}

export const hasToken = () => TOKEN_KEY in localStorage;
export const saveToken = (token) => localStorage.setItem(TOKEN_KEY, token);
export const deleteToken = () => localStorage.removeItem(TOKEN_KEY);

/** Moves a token from the URL fragment, which browsers do not send to the server, to local storage. Returns whether there was one. */
export function saveTokenFromUrl() {
  const token = location.hash.match(/^#token=(\w+)$/)?.[1];
  if (!token) return false;
  saveToken(token);
  history.replaceState(null, "", location.pathname + location.search);
  return true;
}

async function sendRequest(path, timeoutMs, options) {
  const headers = { Authorization: `Bearer ${localStorage.getItem(TOKEN_KEY)}` };
  const response = await fetch(pathPrefix + path, { headers, signal: AbortSignal.timeout(timeoutMs), ...options });
  if (response.status === 401) throw new UnauthorisedError("the token is invalid or was revoked");
  const body = await response.json();
  if (!response.ok) throw new ResponseError(body.error);
  return body;
}

export const getJson = (path, query) => sendRequest(query ? `${path}?${new URLSearchParams(query)}` : path, REQUEST_TIMEOUT_MS);
export const postJson = (path, body) => sendRequest(path, COMMAND_TIMEOUT_MS, { method: "POST", body: JSON.stringify(body) });
