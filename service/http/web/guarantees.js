// A version's two trade-offs: error against the share accepted, and coverage against the length of the lists.

import { html, quiet, shape, table } from "./dom.js";
import { defaultApproach } from "./feeds.js";
import { count, percent, setting } from "./words.js";

export function acceptanceTable(calibration, defaultError) {
  const title = "How much can be accepted";
  const rows = tablesOf(calibration)?.accept.map((row) => [level(row.max_error, defaultError), accepted(row)]);
  if (!rows) {
    const cause = calibration.version ? `Version ${calibration.version} has no error bound` : "Nothing is calibrated";
    return part(title, `${cause}, so no answer is accepted or given a list of possible classes. A refit adds both.`);
  }
  const meaning = "The more error you allow, the fewer images need review.";
  return part(title, meaning, table(["Error allowed", "Share accepted"], rows));
}

/** It is null for a version that gives no lists. */
export function coverageTable(calibration, defaultCoverage) {
  const rows = tablesOf(calibration)?.sets.map((row) => [
    level(row.coverage, defaultCoverage),
    row.mean_size.toFixed(1),
  ]);
  if (!rows) return null;
  const meaning = "Coverage is how often the true class is among them.";
  return part("How many classes are possible", meaning, table(["Coverage", "Classes, on average"], rows));
}

const tablesOf = (calibration) => calibration.guarantees?.[defaultApproach(calibration)];

const part = (title, text, content) => html("div", { class: "trade-off" }, html("h3", {}, title), quiet(text), content);

const level = (value, usual) => [setting(value), value === usual && html("span", { class: "badge" }, "default")];

const accepted = ({ share_accepted: share, rows_needed: rows }) =>
  rows ? `None; it takes about ${count(rows, "validation row")}` : [percent(share), shape("bar after", share)];
