// Images that show nothing that a model could know. They are drawn the same each time, so that the drift monitor,
// which counts distinct images, is not alarmed by someone who keeps trying them.

import { html } from "./dom.js";

const SIDE = 64;

function noise(pen) {
  let state = 1;
  const next = () => (state = (state * 48271) % 2147483647) % 256;
  for (let y = 0; y < SIDE; y += 2) {
    for (let x = 0; x < SIDE; x += 2) paint(pen, `rgb(${next()} ${next()} ${next()})`, x, y, 2, 2);
  }
}

function stripes(pen) {
  for (let x = 0; x < SIDE; x += 4) paint(pen, x % 8 ? "#1d3557" : "#f1c453", x, 0, 4, SIDE);
}

function text(pen) {
  paint(pen, "#f6f3ea");
  Object.assign(pen, { fillStyle: "#222", font: "bold 14px sans-serif" });
  ["Lorem ip", "sum dolo", "r sit ame", "t, consec"].forEach((line, row) => pen.fillText(line, 2, 14 + 15 * row));
}

function paint(pen, colour, x = 0, y = 0, width = SIDE, height = SIDE) {
  pen.fillStyle = colour;
  pen.fillRect(x, y, width, height);
}

const SAMPLES = { Noise: noise, Stripes: stripes, Text: text, Blank: (pen) => paint(pen, "#7fb3a6") };

/** A button for each sample, which passes it to `take` as a file. */
export const sampleButtons = (take) =>
  Object.entries(SAMPLES).map(([name, drawSample]) => {
    const canvas = html("canvas", { width: SIDE, height: SIDE, "aria-hidden": "true" });
    drawSample(canvas.getContext("2d"));
    const png = new Promise((resolve) => canvas.toBlob(resolve));
    const click = async () => take(new File([await png], `${name.toLowerCase()}.png`, { type: "image/png" }));
    return html("button", { click }, canvas, name);
  });
