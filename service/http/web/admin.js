// The admin token, and the history of versions that it opens. The token is never stored, and never put in an address.

import { call } from "./api.js";
import { byId, say } from "./dom.js";
import { Feed, monitor, served } from "./feeds.js";

let token = "";

export const admin = (method, path, options) => call(method, `admin/${path}`, { token, ...options });

/** The stored versions, and whether a refit is running. Its value is null while the page is locked. */
export const history = new Feed(async () => {
  if (!token) return null;
  // In this order, the version of a refit that has ended is sure to be in the list.
  const refit = await admin("GET", "refit");
  return { refit, ...(await admin("GET", "calibrations")) };
});

export const refreshAll = () => Promise.all([history.refresh(), served.refresh(), monitor.refresh()]);

async function lock(reason) {
  token = "";
  await history.refresh();
  say(byId("admin-error"), reason, "error");
  byId("token").focus();
}

async function unlock() {
  const typed = byId("token").value.trim();
  say(byId("admin-error"), "");
  try {
    await admin("GET", "refit", { token: typed });
  } catch (error) {
    return say(byId("admin-error"), error.message, "error");
  }
  token = typed;
  byId("token").value = "";
  await history.refresh();
  byId("source").focus();
}

history.subscribe((value) => {
  if (history.error?.status === 401) return lock("The admin token has been changed. Enter the new one.");
  // A service that cannot be reached has no status, and is reported at the top of the page.
  if (token) say(byId("admin-error"), history.error?.status ? history.error.message : "", "error");
  byId("unlock").hidden = Boolean(value);
  for (const part of document.querySelectorAll(".admin")) part.hidden = !value;
});

byId("lock").addEventListener("click", () => lock(""));
byId("unlock").addEventListener("submit", (event) => {
  event.preventDefault();
  unlock();
});
