// The form that makes a new version.

import { admin, history, refreshAll } from "./admin.js";
import { NoAnswer } from "./api.js";
import { byId, say } from "./dom.js";
import { FilePicker } from "./file_picker.js";
import { announce, follow, remember, showProgress } from "./refit_outcome.js";
import { view } from "./versions.js";
import { sentence } from "./words.js";

const [form, button, status] = ["refit", "start-refit", "refit-status"].map(byId);
const pickers = {
  logits: new FilePicker(byId("logits"), "Validation file"),
  labels: new FilePicker(byId("labels"), "Separate labels, if any"),
  calibration: new FilePicker(byId("calibration"), "Calibration file"),
};
const SOURCES = {
  upload: { path: "refit", needs: "logits", query: {}, verb: "Refit" },
  feedback: { path: "refit", query: { source: "feedback" }, verb: "Refit" },
  calibration: { path: "calibrations", needs: "calibration", query: {}, verb: "Upload" },
};

function showFieldsOfSource() {
  button.textContent = SOURCES[byId("source").value].verb;
  for (const field of form.querySelectorAll("[data-sources]")) {
    field.hidden = !field.dataset.sources.split(" ").includes(byId("source").value);
  }
}

/** The request that the fields in sight describe. */
function request() {
  const { path, needs, query } = SOURCES[byId("source").value];
  const menus = [...form.querySelectorAll("label:not([hidden]) > select[name]")].filter((menu) => menu.value);
  const files = Object.entries(pickers).filter(([id, picker]) => picker.file && !byId(id).hidden);
  return {
    path,
    isComplete: !needs || Boolean(pickers[needs].file),
    query: { ...query, ...Object.fromEntries(menus.map((menu) => [menu.name, menu.value])) },
    files: Object.fromEntries(files.map(([id, picker]) => [id, picker.file])),
    subject: files.map(([, picker]) => `“${picker.file.name}”`).join(" and ") || "the audit's labels",
  };
}

async function refit({ path, query, files, subject }) {
  const onProgress = (share) =>
    share < 1 ? showProgress(`Uploading ${subject}…`, share) : showProgress(`Fitting ${subject}…`);
  onProgress(Object.keys(files).length ? 0 : 1);
  remember({ subject, after: history.value.versions[0]?.version ?? 0 });
  try {
    const { version, activated: active, reason } = await admin("POST", path, { query, files, onProgress });
    await refreshAll();
    announce({ version, active, reason });
    if (history.value) await view(version);
  } catch (error) {
    if (error instanceof NoAnswer) await follow();
    else announce({ failure: `No version was made from ${subject}. ${sentence(error.message)}` });
  }
}

form.addEventListener("submit", async (event) => {
  event.preventDefault();
  if (button.ariaDisabled) return;
  const asked = request();
  if (!asked.isComplete) return say(status, "Choose a file first.", "error");
  button.ariaDisabled = "true";
  await refit(asked);
  button.ariaDisabled = null;
});
byId("source").addEventListener("change", showFieldsOfSource);
showFieldsOfSource();
