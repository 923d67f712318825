// Small elements that several cards share.

import { html } from "./dom.js";

/** The number of class colours in the style sheet. Further hues are spaced by the golden angle. */
const PALETTE_SIZE = 10;

/** The colour depends on the index of `className` in `task.classes`. */
export function getClassColour(className, task) {
  const index = task.classes.indexOf(className);
  if (index < 0) return "var(--muted)";
  return index < PALETTE_SIZE ? `var(--class-${index})` : `oklch(0.68 0.13 ${(index * 137.5) % 360})`;
}

export const renderDot = (colour) => html("span", { class: "dot", style: { background: colour } });

export const renderName = (name) => html("span", { class: "name", title: name }, name);

export const renderClass = (className, task) =>
  html("span", { class: "class" }, renderDot(getClassColour(className, task)), renderName(className));

export const renderBadge = (text, severity, tooltip) => html("span", { class: `badge ${severity}`, title: tooltip }, text);

export const renderHeader = (title, ...children) => html("header", {}, html("h2", {}, title), children);

export const renderNote = (text) => html("span", { class: "muted small" }, text);

export const renderHeadline = (value, caption) =>
  html("p", { class: "headline" }, html("strong", {}, value), " ", html("span", { class: "muted" }, caption));

export const renderPlaceholder = (text) => html("p", { class: "empty" }, text);

export function renderBar(fraction, colour = "var(--accent)") {
  const width = `${100 * Math.min(fraction || 0, 1)}%`;
  return html("span", { class: "bar" }, html("span", { style: { width, background: colour } }));
}
