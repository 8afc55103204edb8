import { call } from "./api.js";
import { byId, html, percent, reporting } from "./dom.js";

const APPROACHES = { 1: "1, direct", 2: "2, location shift", 3: "3, equivalent logit" };
const SCORES = { entropy: "Entropy", variation_ratio: "Variation ratio", mutual_information: "Mutual information" };

let image = null;
let threshold = null;
let latest = 0;

/** Show what is served now, and answer again for the image in hand. */
export async function refresh() {
  const { model, passes, device, calibration, ood_percentile } = await call("GET", "v1/model");
  threshold = ood_percentile;
  const fit = calibration.version ? `${calibration.method}, version ${calibration.version}` : "not calibrated";
  const served = device ? `${model} · ${passes} passes on ${device}` : "no model";
  byId("model").textContent = `${served} · ${fit}`;
  const chosen = Number(byId("approach").value);
  byId("approach").replaceChildren(...calibration.approaches.map((each) => html("option", { value: each }, APPROACHES[each])));
  byId("approach").value = calibration.approaches.includes(chosen) ? chosen : Math.max(...calibration.approaches);
  await classify();
}

function choose(file) {
  if (!file) return;
  image = file;
  URL.revokeObjectURL(byId("preview").src);
  Object.assign(byId("preview"), { src: URL.createObjectURL(file), hidden: false });
  byId("image-name").textContent = file.name;
  classify();
}

async function classify() {
  if (!image) return;
  const turn = ++latest;
  byId("hint").hidden = byId("answer").hidden = true;
  await reporting(byId("predict-error"), async () => {
    const ask = async (query) => (await call("POST", `v1/predict?${query}`, { body: image })).predictions[0];
    const [before, after] = await Promise.all([ask("calibrated=false"), ask(`approach=${byId("approach").value}`)]);
    if (turn === latest) show(before, after);
  });
}

function show(before, after) {
  const flag = after.ood?.flagged ? [html("span", { class: "flag" }, "unusually uncertain")] : [];
  byId("verdict").replaceChildren(html("strong", {}, after.label), ` ${percent(after.confidence)} `, ...flag);
  byId("classes").replaceChildren(...after.top.map((top) => classRow(top, before.probabilities[top.class_index])));
  byId("scores").replaceChildren(...Object.keys(SCORES).map((name) => scoreRow(name, after)));
  byId("answer").hidden = false;
}

function classRow({ label, probability }, before) {
  const figures = html("span", { class: "figure" }, `${percent(before)} → `, html("b", {}, percent(probability)));
  return html("li", {}, html("span", {}, label), figures, placed("bar before", before), placed("bar after", probability));
}

function scoreRow(name, prediction) {
  const title = html("span", {}, `${SCORES[name]} `, html("b", {}, prediction[name].toFixed(2)));
  if (!prediction.ood) return html("li", {}, title, html("span", { class: "figure" }, "no fit yet"));
  const share = prediction.ood[`${name}_percentile`];
  const zone = name === "entropy" ? [placed("flag-zone", threshold)] : [];
  const scale = html("div", { class: "scale" }, ...zone, placed("marker", share));
  return html("li", {}, title, html("span", { class: "figure" }, `above ${percent(share, 0)} of them`), scale);
}

function placed(kind, share) {
  const node = html("div", { class: kind });
  node.style.setProperty("--share", percent(share, 2));
  return node;
}

byId("image").addEventListener("change", (event) => choose(event.target.files[0]));
byId("preview").addEventListener("error", (event) => (event.target.hidden = true));
byId("approach").addEventListener("change", classify);
byId("try").addEventListener("dragover", (event) => event.preventDefault());
byId("try").addEventListener("drop", (event) => {
  event.preventDefault();
  choose(event.dataTransfer.files[0]);
});
reporting(byId("predict-error"), refresh);
