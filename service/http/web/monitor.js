// What an operator wants to know now: drift in the traffic, what the audit's labels show, and the guarantees.

import { byId, draw, html, quiet, table } from "./dom.js";
import { monitor, served } from "./feeds.js";
import { acceptanceTable, coverageTable } from "./guarantees.js";
import { count, percent, sentence, setting } from "./words.js";

const LEAST_IMAGES = 50; // The drift monitor's MIN_IMAGES.
const FIGURES = {
  accuracy: "Accuracy",
  accepted_error: "Error among accepted answers",
  coverage: "Lists that held the true class",
  ece: "Gap between confidence and accuracy (ECE)",
};

const state = (tone, headline, explanation) => [html("p", { class: `state ${tone}` }, headline), quiet(explanation)];

function drift({ foreign, shifted, images, isCalibrated }) {
  const basis = `This is judged from this replica's last ${count(images, "distinct image")}.`;
  if (!isCalibrated) return state("plain", "Drift is not being watched.", "That takes a calibration to compare with.");
  if (foreign) {
    return state(
      "error",
      "Too many recent images are unfamiliar.",
      `The guarantees do not cover them. Check what is being sent. ${basis}`,
    );
  }
  if (shifted) {
    return state(
      "warning",
      "The traffic has shifted.",
      `The images are familiar, but their classes or difficulty have changed. Consider a refit. ${basis}`,
    );
  }
  if (images < LEAST_IMAGES) {
    return state(
      "plain",
      "It is too early to tell.",
      `This replica has seen ${images} of the ${LEAST_IMAGES} distinct images that it takes.`,
    );
  }
  return state("good", "The traffic looks like the validation images.", basis);
}

function audit(figures) {
  const rows = Object.entries(FIGURES)
    .filter(([name]) => figures[name] !== null)
    .map(([name, title]) => [title, percent(figures[name]), figures[`${name}_interval`].map(percent).join(" to ")]);
  return [...auditState(figures), rows.length > 0 && table(["Figure", "Measured", "95% interval"], rows)];
}

function auditState({ labelled, guarantee_broken, biased, note, share }) {
  const basis = note ? sentence(note) : `This rests on ${count(labelled, "label")} for the active version's answers.`;
  if (biased) return state("warning", "The labels cannot be used.", basis);
  if (guarantee_broken) return state("error", "A guarantee is broken.", `Refit from the audit's labels. ${basis}`);
  if (labelled) return state("good", "No guarantee is seen to be broken.", basis);
  if (share)
    return state(
      "plain",
      "There are no labels yet.",
      `The service draws ${setting(share)} of its answers for people to label.`,
    );
  return state(
    "plain",
    "The audit is off.",
    "Start the service with --audit-share to check a sample of its answers against people's labels.",
  );
}

function show() {
  if (!served.value) return;
  const { calibration, audit_share: share, max_error, coverage } = served.value;
  draw(byId("guarantees"), [calibration, max_error, coverage], () => [
    acceptanceTable(calibration, max_error),
    coverageTable(calibration, coverage),
  ]);
  if (monitor.error) {
    for (const id of ["drift", "audit"])
      draw(byId(id), monitor.error.message, (text) => state("plain", "Not known now.", sentence(text)));
  } else if (monitor.value) {
    draw(byId("drift"), { ...monitor.value.drift, isCalibrated: calibration.version !== null }, drift);
    draw(byId("audit"), { ...monitor.value.audit, share }, audit);
  }
}

served.subscribe(show);
monitor.subscribe(show);
