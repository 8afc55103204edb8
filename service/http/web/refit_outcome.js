// Say how a refit is going and how it ended. The service finishes a refit even if its caller goes away, so after a
// reload or a lost connection the outcome is worked out from the versions that the service has.

import { history } from "./admin.js";
import { byId, say } from "./dom.js";
import { served } from "./feeds.js";
import { finding } from "./words.js";

// A prefix can put several services on one origin, and each has its own refit.
const KEY = `refit at ${location.pathname}`;

const [status, progress] = ["refit-status", "progress"].map(byId);

/** The refit whose answer was lost, as `{subject, after}`, where `after` is the newest version from before it. */
let lost = JSON.parse(sessionStorage.getItem(KEY));
let started = null;

/** Note a refit that is starting, in a place that outlasts a reload. */
export function remember(refit) {
  [started, lost] = [refit, null];
  sessionStorage.setItem(KEY, JSON.stringify(refit));
}

/** Without a share, the bar only shows that work is going on. */
export function showProgress(text, share) {
  say(status, text);
  progress.hidden = false;
  if (share === undefined) progress.removeAttribute("value");
  else progress.value = share;
}

/** End with a version, or with a `failure`. */
export function announce({ version, active, reason, failure }) {
  lost = null;
  sessionStorage.removeItem(KEY);
  progress.hidden = true;
  if (failure) say(status, failure, "error");
  else if (active) say(status, `Version ${version} was made and activated. ${finding(reason)}`, "good");
  else say(status, `Version ${version} was stored, but not activated. ${finding(reason)}`, "warning");
}

/** Keep looking for the outcome of the refit that was last started, since its own answer will not come. */
export async function follow() {
  showProgress("The connection was lost, but the refit may be going on. Its outcome will appear here.");
  await history.refresh();
  lost = started;
  lookForOutcome();
}

function lookForOutcome() {
  if (!lost) return;
  // Without the token, only the active version can be seen.
  const versions = history.value?.versions ?? [{ ...served.value?.calibration, active: true }];
  const made = versions.findLast((each) => each.version > lost.after);
  if (made) return announce(made);
  if (!history.value) {
    progress.hidden = true;
    return say(
      status,
      `A refit of ${lost.subject} was under way, and may be going on. Enter the admin token to follow it.`,
    );
  }
  if (history.error) return;
  const { running, last_error } = history.value.refit;
  if (running) return showProgress(`The service is still fitting ${lost.subject}…`);
  // Another replica may be the one that is fitting, so the page goes on looking until it is next reloaded.
  sessionStorage.removeItem(KEY);
  progress.hidden = true;
  const cause = last_error
    ? `The last refit failed: ${last_error}`
    : "The upload may have been cut short, so try again";
  say(status, `No version has come from ${lost.subject}, and this replica is not fitting. ${cause}`, "error");
}

history.subscribe(lookForOutcome);
served.subscribe(lookForOutcome);
