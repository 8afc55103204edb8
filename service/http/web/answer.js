// What a card shows under the decision: whether the image is familiar, its possible classes, and the scores.

import { html, quiet, shape, table } from "./dom.js";
import { chance, count, rank, sentence, setting } from "./words.js";

const MOST_CLASSES_SHOWN = 6;
const SCORES = {
  entropy: ["Entropy", "How widely the probability is spread over the classes."],
  variation_ratio: ["Variation ratio", "The chance, by the model's own account, that its best guess is wrong."],
  mutual_information: ["Mutual information", "How much the passes, each with different dropout, disagree."],
};

/** `uncalibrated` fetches the image's prediction without calibration. It is called only if the details are opened. */
export function answerBody(answer, model, uncalibrated) {
  const [prediction] = answer.predictions;
  return [
    ...(prediction.ood?.novelty_percentile == null ? [] : [familiarity(prediction.ood, model.ood_percentile)]),
    ...(prediction.prediction_set ? [possibleClasses(prediction, model.coverage)] : []),
    details(answer, uncalibrated),
  ];
}

function familiarity({ flagged, novelty_percentile: percentile }, threshold) {
  const title = html("h4", {}, flagged ? "The image is unfamiliar" : "The image is familiar");
  return html(
    "div",
    { class: "familiarity" },
    html("div", { class: "heading" }, title, quiet(`The oddest ${setting(1 - threshold)} are flagged`)),
    html("div", { class: "scale" }, shape("flag-zone", threshold), shape("marker", percentile)),
    quiet(rank(percentile, "More unusual", "More ordinary")),
  );
}

function possibleClasses({ prediction_set: classes, ood }, coverage) {
  const chips = (some) =>
    html(
      "ul",
      { class: "chips" },
      some.map((each) => html("li", {}, each.label, " ", html("b", {}, chance(each.probability)))),
    );
  const rest = classes.slice(MOST_CLASSES_SHOWN);
  return html(
    "div",
    { class: "possible" },
    html("h4", {}, count(classes.length, "possible class", "possible classes")),
    chips(classes.slice(0, MOST_CLASSES_SHOWN)),
    rest.length > 0 && html("details", {}, html("summary", {}, `${rest.length} more`), chips(rest)),
    quiet(
      ood.flagged
        ? "For an unfamiliar image, the truth may well be none of these."
        : `Over many images, the true class is listed at least ${setting(coverage)} of the time.`,
    ),
  );
}

function details({ calibration, passes, predictions: [prediction] }, uncalibrated) {
  const classes = html("div", { class: "classes" }, topClasses(prediction, calibration.version));
  const compare = async () => {
    try {
      classes.replaceChildren(topClasses(prediction, calibration.version, await uncalibrated()));
    } catch (error) {
      classes.append(quiet(`The uncalibrated figures are missing. ${sentence(error.message)}`));
    }
  };
  const source = calibration.version
    ? `version ${calibration.version}, approach ${calibration.approach}`
    : "no calibration";
  const node = html(
    "details",
    { class: "more" },
    html("summary", {}, "Probabilities and scores"),
    classes,
    html(
      "ul",
      { class: "scores" },
      Object.keys(SCORES).map((name) => score(name, prediction)),
    ),
    quiet(`Answered from ${count(passes, "pass", "passes")}, with ${source}.`),
    prediction.audit_id && quiet(`This image was drawn for audit, with the id ${prediction.audit_id}.`),
  );
  if (calibration.version) node.addEventListener("toggle", compare, { once: true });
  return node;
}

function topClasses({ top }, version, uncalibrated) {
  const cell = (kind, probability) => [chance(probability), shape(`bar ${kind}`, probability)];
  if (!version)
    return table(
      ["Class", "Uncalibrated"],
      top.map((each) => [each.label, cell("before", each.probability)]),
    );
  const rows = top.map(({ label, class_index, probability }) => [
    label,
    uncalibrated ? cell("before", uncalibrated.probabilities[class_index]) : "…",
    cell("after", probability),
  ]);
  return table(["Class", "Uncalibrated", "Calibrated"], rows);
}

function score(name, prediction) {
  const [title, meaning] = SCORES[name];
  const standing = prediction.ood ? ` ${rank(prediction.ood[`${name}_percentile`])}` : "";
  return html("li", {}, html("h4", {}, `${title} ${Math.abs(prediction[name]).toFixed(2)}`), quiet(meaning + standing));
}
