// Build the page. Strings only ever become text nodes, so no label or file name can be taken for markup.

import { sentence } from "./words.js";

export const byId = (id) => document.getElementById(id);

/** An attribute whose value is a function is an event listener. Children that are null or false are left out. */
function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else node.setAttribute(name, value);
  }
  node.append(...present(children));
  return node;
}

const present = (children) => children.flat().filter((child) => child != null && child !== false);

export const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const quiet = (...children) => html("p", { class: "quiet" }, ...children);

export function table(headings, rows) {
  const head = html(
    "tr",
    {},
    headings.map((text) => html("th", { scope: "col" }, text)),
  );
  const body = rows.map((cells) =>
    html(
      "tr",
      {},
      cells.map((cell) => html("td", {}, cell)),
    ),
  );
  return html("table", {}, html("thead", {}, head), html("tbody", {}, body));
}

/** A bar or a mark, which the style sheet sizes or places by a share between 0 and 1. */
export function shape(kind, share) {
  const node = html("span", { class: kind });
  node.style.setProperty("--share", `${100 * share}%`);
  return node;
}

const drawn = new WeakMap();

/** Fill `place` with `render(data)`, but only if the data have changed, so that polling keeps focus and selection. */
export function draw(place, data, render) {
  const key = JSON.stringify(data);
  if (drawn.get(place) === key) return;
  drawn.set(place, key);
  place.replaceChildren(...present([render(data)]));
}

/** Show a message, and scroll to it if it is new. `tone` is "error", "good", "warning" or "plain". */
export function say(place, text, tone = "plain") {
  const shown = text && sentence(text);
  if (place.textContent === shown) return;
  Object.assign(place, { textContent: shown, className: `message ${tone}` });
  if (shown) place.scrollIntoView({ block: "nearest" });
}

/** Call `take` with the files that are chosen in a file input, even if they are the same as the last time. */
export function onFilesChosen(input, take) {
  input.addEventListener("change", () => {
    const files = [...input.files];
    input.value = "";
    if (files.length) take(files);
  });
}
