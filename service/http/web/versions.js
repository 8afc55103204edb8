// List the stored versions, show one's report, and activate or roll back.

import { admin, history, refreshAll } from "./admin.js";
import { NoAnswer } from "./api.js";
import { byId, draw, html, quiet, say } from "./dom.js";
import { served } from "./feeds.js";
import { report } from "./report.js";
import { count, finding, sentence } from "./words.js";

// A switch can end between the two halves of a double click, so the buttons rest for at least this long.
const REST_MS = 700;

let viewed = null;
let followed;

const activeNow = (version) => (version ? `Version ${version} is active` : "The service is uncalibrated");

async function switchVersion(path, query) {
  const [buttons, status] = [byId("switches"), byId("switch-status")];
  if (buttons.ariaDisabled) return;
  buttons.ariaDisabled = "true";
  const rested = new Promise((resolve) => setTimeout(resolve, REST_MS));
  say(status, "");
  const failure = await admin("POST", path, { query }).then(
    () => null,
    (error) => error,
  );
  await refreshAll();
  const now = history.error || !history.value ? "The list will show what is active" : activeNow(history.value.active);
  if (!failure) say(status, now, "good");
  else
    say(status, `${failure instanceof NoAnswer ? "The answer was lost." : sentence(failure.message)} ${now}`, "error");
  // The button that was pressed may be gone, and a keyboard user should not have to start again from the top.
  if (document.activeElement === document.body) buttons.querySelector("[aria-current] button")?.focus();
  await rested;
  buttons.ariaDisabled = null;
}

/** Show a version's report, or none for null. */
export async function view(version) {
  viewed = version;
  markViewed();
  let content = [];
  try {
    if (version) content = report(await admin("GET", `calibrations/${version}`), served.value?.max_error);
  } catch (error) {
    content = [html("p", { class: "message error" }, `Version ${version} cannot be shown. ${sentence(error.message)}`)];
  }
  if (viewed === version) byId("report").replaceChildren(...content);
}

function markViewed() {
  for (const row of byId("versions").children) row.ariaCurrent = row.dataset.version === String(viewed) ? "true" : null;
}

function versionRow({ version, active, method, rows, created, reason }) {
  const button = (text, click) => html("button", { "aria-label": `${text} version ${version}`, click }, text);
  const when = new Date(created).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
  const text = html(
    "div",
    {},
    html("h4", {}, `Version ${version}`, active && html("span", { class: "badge" }, "active")),
    quiet(`${when} · ${method} · ${count(rows, "row")}`),
    reason && quiet(finding(reason)),
  );
  const show = () => view(version).then(() => byId("report").firstChild?.scrollIntoView({ block: "nearest" }));
  const activate = () => switchVersion(`calibrations/${version}/activate`);
  return html("li", { "data-version": version }, text, !active && button("Activate", activate), button("View", show));
}

history.subscribe(() => {
  if (!history.value) return;
  const { versions, active, can_roll_back, rollback_to, refit } = history.value;
  draw(byId("versions"), versions, () =>
    versions.length ? versions.map(versionRow) : html("li", {}, "There are none yet."),
  );
  draw(
    byId("rollback"),
    rollback_to,
    () => `Roll back to ${rollback_to ? `version ${rollback_to}` : "no calibration"}`,
  );
  byId("rollback").hidden = !can_roll_back;
  byId("running").hidden = !refit.running;
  if (followed !== active) {
    followed = active;
    say(byId("switch-status"), "");
    view(active);
  }
  markViewed();
});

// The service refuses if the version that the page shows as active no longer is.
byId("rollback").addEventListener("click", () => switchVersion("rollback", { if_active: history.value.active ?? 0 }));
