// One version's report: its reliability diagram, its held-out figures and what it can accept.

import { html, quiet, svg, table } from "./dom.js";
import { defaultApproach } from "./feeds.js";
import { acceptanceTable } from "./guarantees.js";
import { count, percent } from "./words.js";

const CURVES = { before: "uncalibrated", after: "calibrated" };
const FIGURES = {
  accuracy: ["Accuracy", percent],
  ece: ["Gap between confidence and accuracy (ECE)", percent],
  nll: ["Log loss (NLL); lower is better", (value) => value.toFixed(3)],
};

export function report(calibration, defaultError) {
  const approach = defaultApproach(calibration);
  const heldOut = calibration.held_out[approach];
  return [
    html("h3", {}, `Version ${calibration.version}`),
    quiet(`Fitted on ${count(calibration.rows, "row")}, using ${calibration.chosen[approach]}.`),
    ...(heldOut ? [diagram(approach, heldOut), figures(heldOut)] : []),
    acceptanceTable(calibration, defaultError),
    ...calibration.notes.map((note) => quiet(note)),
  ];
}

function diagram(approach, heldOut) {
  const x = (share) => 50 + 290 * share;
  const y = (share) => 210 - 200 * share;
  const grid = [0, 0.25, 0.5, 0.75, 1].flatMap((tick) => [
    svg("line", { class: "grid", x1: x(0), x2: x(1), y1: y(tick), y2: y(tick) }),
    svg("text", { x: x(0) - 6, y: y(tick) + 3, "text-anchor": "end" }, `${100 * tick}%`),
    svg("text", { x: x(tick), y: y(0) + 14, "text-anchor": "middle" }, `${100 * tick}%`),
  ]);
  const curves = Object.keys(CURVES).map((curve) => {
    const points = heldOut[curve].reliability.map((bin) => [x(bin.confidence), y(bin.accuracy)]);
    const dots = points.map(([cx, cy]) => svg("circle", { cx, cy, r: 2.5 }));
    return svg("g", { class: curve }, svg("polyline", { points: points.join(" ") }), dots);
  });
  const picture = svg(
    "svg",
    { viewBox: "0 0 356 244", role: "img", "aria-label": "Reliability diagram" },
    grid,
    svg("line", { class: "ideal", x1: x(0), y1: y(0), x2: x(1), y2: y(1) }),
    curves,
    svg("text", { x: x(0.5), y: 240, "text-anchor": "middle" }, "how sure the model was"),
    svg("text", { transform: `translate(9 ${y(0.5)}) rotate(-90)`, "text-anchor": "middle" }, "how often it was right"),
  );
  const keys = Object.entries(CURVES).map(([curve, name]) => html("span", { class: `key ${curve}` }, name));
  const rows = count(heldOut.rows, "held-out row");
  const caption = `The nearer the dashed line, the better. From ${rows}, under approach ${approach}.`;
  return html("figure", {}, picture, html("figcaption", { class: "quiet" }, html("p", {}, keys), caption));
}

function figures({ before, after }) {
  const rows = Object.entries(FIGURES).map(([name, [title, format]]) => [
    title,
    format(before[name]),
    format(after[name]),
  ]);
  return table(["Figure", "Uncalibrated", "Calibrated"], rows);
}
