// One version's reliability diagram and held-out figures.

import { html, percent, svg } from "./dom.js";

export function report(version) {
  const heldOut = Object.entries(version.held_out);
  const parts = [html("h3", {}, `Version ${version.version}: ${version.method} on ${version.rows.toLocaleString()} rows`)];
  if (heldOut.length) parts.push(diagram(...heldOut.at(-1)), figures(heldOut));
  return [...parts, ...version.notes.map((note) => html("p", { class: "quiet" }, note))];
}

function diagram(approach, heldOut) {
  const x = (share) => 44 + 300 * share;
  const y = (share) => 210 - 200 * share;
  const grid = [0, 0.25, 0.5, 0.75, 1].flatMap((tick) => [
    svg("line", { class: "grid", x1: x(0), x2: x(1), y1: y(tick), y2: y(tick) }),
    svg("text", { x: x(0) - 6, y: y(tick) + 3, "text-anchor": "end" }, tick),
    svg("text", { x: x(tick), y: y(0) + 14, "text-anchor": "middle" }, tick),
  ]);
  const curves = ["before", "after"].map((when) => {
    const points = heldOut[when].reliability.map((bin) => [x(bin.confidence), y(bin.accuracy)]);
    const dots = points.map(([cx, cy]) => svg("circle", { cx, cy, r: 2.5 }));
    return svg("g", { class: when }, svg("polyline", { points: points.join(" ") }), ...dots);
  });
  const picture = svg(
    "svg",
    { viewBox: "0 0 356 244", role: "img", "aria-label": "Reliability diagram" },
    ...grid,
    svg("line", { class: "ideal", x1: x(0), y1: y(0), x2: x(1), y2: y(1) }),
    ...curves,
    svg("text", { x: x(0.5), y: 240, "text-anchor": "middle" }, "confidence"),
    svg("text", { transform: `translate(9 ${y(0.5)}) rotate(-90)`, "text-anchor": "middle" }, "accuracy"),
  );
  const keys = ["before", "after"].map((when) => html("span", { class: `key ${when}` }, when));
  const caption = `${heldOut.rows.toLocaleString()} held-out rows, approach ${approach}`;
  return html("figure", {}, picture, html("figcaption", { class: "quiet" }, caption, ...keys));
}

function figures(heldOut) {
  const row = (tag, cells) => html("tr", {}, ...cells.map((cell) => html(tag, {}, cell)));
  const rows = heldOut.map(([approach, { before, after }]) =>
    row("td", [
      approach,
      `${percent(before.ece)} → ${percent(after.ece)}`,
      `${before.nll.toFixed(3)} → ${after.nll.toFixed(3)}`,
      percent(after.accuracy),
    ]),
  );
  return html("table", {}, row("th", ["Approach", "ECE", "NLL", "Accuracy"]), ...rows);
}
