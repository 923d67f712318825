// DOM helpers. Strings always become text nodes, so user-defined names are never parsed as HTML.

const TOAST_DURATION_MS = 6000;

export const $ = (selector) => document.querySelector(selector);

const isRendered = (value) => value !== null && value !== undefined && value !== false;

function initialiseElement(element, { style = {}, ...attributes }, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (name.startsWith("on")) element.addEventListener(name.slice(2), value);
    else if (isRendered(value)) element.setAttribute(name, value);
  }
  for (const [name, value] of Object.entries(style)) element.style.setProperty(name, value);
  return setChildren(element, children);
}

export const html = (tag, attributes = {}, ...children) => initialiseElement(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  initialiseElement(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

/** Replaces the children of `element`. Arrays are flattened; null, undefined and false are skipped. */
export function setChildren(element, ...children) {
  element.replaceChildren(...children.flat(Infinity).filter(isRendered));
  return element;
}

const renderedData = new WeakMap();

/** Calls `render` only if `data` has changed, because replacing elements loses focus, input and clicks. */
export function renderIfChanged(element, data, render) {
  const key = JSON.stringify(data);
  if (renderedData.get(element) !== key) setChildren(element, render(data));
  renderedData.set(element, key);
}

/** Shows `text` temporarily. `severity` is the CSS class "good", "warn" or "bad". */
export function showToast(text, severity) {
  const element = setChildren($("#toast"), text);
  element.className = severity;
  element.getAnimations().forEach((animation) => animation.cancel());
  element.animate({ opacity: [0, 1, 1, 0], offset: [0, 0.03, 0.9, 1] }, TOAST_DURATION_MS);
}
