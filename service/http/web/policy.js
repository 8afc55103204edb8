// The menus for the error allowed, the coverage and the approach. They offer only what the active version can give.

import { byId, draw, html } from "./dom.js";
import { defaultApproach, served } from "./feeds.js";
import { setting } from "./words.js";

const APPROACHES = { 1: "1, direct", 2: "2, location shift", 3: "3, equivalent logit" };

const menus = byId("policy").elements;
const chosen = {};

function choices({ calibration, max_error, coverage }) {
  const approach = defaultApproach(calibration);
  const { accept = [], sets = [] } = calibration.guarantees?.[approach] ?? {};
  return {
    max_error: { values: accept.map((row) => row.max_error), usual: max_error, name: setting },
    coverage: { values: sets.map((row) => row.coverage), usual: coverage, name: setting },
    approach: { values: calibration.approaches, usual: approach, name: (each) => APPROACHES[each] },
  };
}

/** What the user has chosen, as the query of a prediction. The service's own settings decide the rest. */
export const chosenPolicy = () => ({ ...chosen });

export function onPolicyChange(listener) {
  byId("policy").addEventListener("change", ({ target }) => {
    chosen[target.name] = Number(target.value);
    listener();
  });
}

served.subscribe((model) => {
  for (const [key, { values, usual, name }] of Object.entries(model ? choices(model) : {})) {
    if (!values.includes(chosen[key])) delete chosen[key];
    draw(menus[key], [values, usual], () => {
      const selected = chosen[key] ?? usual;
      return values.map((value) =>
        html("option", value === selected ? { value, selected: "" } : { value }, name(value)),
      );
    });
    menus[key].closest("label").hidden = values.length < 2;
  }
});
