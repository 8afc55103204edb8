// Say what is being served, what the model knows, and whether the service can be reached.

import { byId, draw, html } from "./dom.js";
import { defaultApproach, served } from "./feeds.js";
import { count, percent, sentence } from "./words.js";

const EXAMPLE_CLASSES = 4;

function summary({ model, labels, passes, device, calibration }) {
  const running = labels ? `${model} · ${count(passes, "pass", "passes")} on ${device}` : "no model";
  return `${running} · ${calibration.version ? `calibration version ${calibration.version}` : "not calibrated"}`;
}

function knowledge({ labels, accuracy }) {
  const step = Math.ceil(labels.length / EXAMPLE_CLASSES);
  const examples = new Intl.ListFormat("en").format(labels.filter((_, index) => index % step === 0));
  const classes = count(labels.length, "class", "classes");
  const known = `The model knows ${classes}${step > 1 ? ", such as" : ":"} ${examples}.`;
  const record = accuracy == null ? "" : ` It was right on ${percent(accuracy)} of held-out validation images.`;
  return [
    html("p", {}, `${known} It always names one of them.${record}`),
    step > 1 && html("details", {}, html("summary", {}, "See all its classes"), html("p", {}, labels.join(" · "))),
  ];
}

served.subscribe((model) => {
  const trouble = served.error && `${sentence(served.error.message)} The page keeps trying.`;
  draw(byId("connection"), trouble, (text) => text);
  if (!model) return;
  const { labels, calibration } = model;
  draw(byId("model"), summary(model), (text) => text);
  byId("try").hidden = !labels;
  byId("no-model").hidden = Boolean(labels);
  const accuracy = calibration.held_out[defaultApproach(calibration)]?.after.accuracy;
  if (labels) draw(byId("knowledge"), { labels, accuracy }, knowledge);
});
