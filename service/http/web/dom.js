// Building the page. Strings only ever become text nodes, so no label or file name can be markup.

export const byId = (id) => document.getElementById(id);

function fill(node, attributes, children) {
  for (const [name, value] of Object.entries(attributes)) {
    if (typeof value === "function") node.addEventListener(name, value);
    else node.setAttribute(name, value);
  }
  node.append(...children);
  return node;
}

export const html = (tag, attributes = {}, ...children) => fill(document.createElement(tag), attributes, children);

export const svg = (tag, attributes = {}, ...children) =>
  fill(document.createElementNS("http://www.w3.org/2000/svg", tag), attributes, children);

export const percent = (share, digits = 1) => `${(100 * share).toFixed(digits)}%`;

/** Run `work`, and show in `place` what goes wrong. */
export async function reporting(place, work) {
  place.textContent = "";
  try {
    await work();
  } catch (error) {
    place.textContent = error.message;
  }
}
