"use strict";
// Names come from users' code, so text enters the page only as text nodes, through these two.

function make(tag, className, ...children) {
  const element = document.createElement(tag);
  if (className) element.className = className;
  element.append(...children);
  return element;
}

function draw(tag, attributes, ...children) {
  const element = document.createElementNS("http://www.w3.org/2000/svg", tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

function number(value) {
  if (value == null) return "–";
  const digits = value >= 100 ? 0 : value >= 10 ? 1 : 2;
  return value.toLocaleString("en", { maximumFractionDigits: digits });
}

const percent = (share) => (share == null ? "–" : `${Math.round(share * 100)}%`);
const sum = (items, value) => items.reduce((total, item) => total + value(item), 0);
const plural = (count, noun) => `${number(count)} ${noun}${count === 1 ? "" : "s"}`;

const words = (state) => state.replaceAll("_", " ");

const STATE_COLOURS = {
  running: "green", scaled_to_zero: "quiet", deleting: "quiet", unhealthy: "red", failed: "red",
  failing: "red",
};
const stateColour = (state) => STATE_COLOURS[state] ?? "amber";
const stateTag = (state) => (state ? make("span", `tag ${stateColour(state)}`, words(state)) : "");

const MAX_ROWS = 24;

// A column is [title, classes]. Those of the class "wide" are left out on a phone.
function table(columns, rows) {
  if (!rows.length) return "";
  const row = (tag, cells) =>
    make("tr", "", ...columns.map(([, classes], i) => make(tag, classes, cells[i] ?? "")));
  const shown = rows.slice(0, MAX_ROWS);
  if (rows.length > MAX_ROWS) shown.push([`and ${rows.length - MAX_ROWS} more`]);
  return make("table", "",
    row("th", columns.map(([title]) => title)), ...shown.map((cells) => row("td", cells)));
}

// A figure, over a bar that is filled to `share`.
function gauge(text, share, colour = share >= 0.9 ? "amber" : "blue") {
  const box = { class: "bar", viewBox: "0 0 1 1", preserveAspectRatio: "none", "aria-hidden": true };
  const fill = draw("rect", { class: colour, width: Math.min(share || 0, 1), height: 1 });
  return make("span", "gauge", text, draw("svg", box, fill));
}
