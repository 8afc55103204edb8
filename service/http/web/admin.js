import { call } from "./api.js";
import { byId, html, reporting } from "./dom.js";
import { refresh } from "./predict.js";
import { report } from "./report.js";

// The token stays in its field: it is never stored, and never put in an address.
const admin = (method, path, options) => call(method, `admin/${path}`, { token: byId("token").value.trim(), ...options });

const action = (work) => (event) => {
  event.preventDefault();
  byId("status").textContent = "";
  return reporting(byId("admin-error"), () => work(event));
};

async function showVersions(shown) {
  const { active, versions } = await admin("GET", "calibrations");
  byId("admin").hidden = false;
  byId("versions").replaceChildren(...versions.map(versionRow));
  if (shown ?? active) await showReport(shown ?? active);
}

async function showReport(number) {
  byId("report").replaceChildren(...report(await admin("GET", `calibrations/${number}`)));
  for (const row of byId("versions").children) row.classList.toggle("shown", row.dataset.version === String(number));
}

function versionRow({ version, active, method, created, reason }) {
  const button = (text, work) => html("button", { "aria-label": `${text} version ${version}`, click: action(work) }, text);
  const state = active
    ? html("span", { class: "live" }, "active")
    : button("Activate", () => switchTo(`calibrations/${version}/activate`));
  const when = new Date(created).toLocaleString([], { dateStyle: "medium", timeStyle: "short" });
  const text = html("div", {}, html("b", {}, `${version} · ${method}`), ` ${when}`, html("p", { class: "quiet" }, reason));
  return html("li", { "data-version": version }, text, state, button("View", () => showReport(version)));
}

async function switchTo(path) {
  const { version } = await admin("POST", path);
  await changed(version, `Version ${version} is active.`);
  byId("versions").querySelector(".shown button").focus(); // The button that was pressed may be gone.
}

async function changed(version, message) {
  await Promise.all([showVersions(version), refresh()]);
  byId("status").textContent = message;
}

async function refit({ target: form }) {
  const body = new FormData();
  for (const name of ["logits", "labels"]) for (const file of byId(name).files) body.append(name, file);
  const query = new URLSearchParams([...new FormData(form)].filter(([, value]) => value));
  const [progress, submit] = [byId("progress"), form.querySelector("button")];
  const onProgress = (share) => {
    byId("status").textContent = share < 1 ? "Uploading…" : "Fitting…";
    if (share < 1) progress.value = share;
    else progress.removeAttribute("value");
  };
  Object.assign(progress, { value: 0, hidden: false });
  submit.disabled = true;
  try {
    const { version, activated, reason } = await admin("POST", `refit?${query}`, { body, onProgress });
    await changed(version, `Version ${version} is ${activated ? "active" : "stored, but not active"}: ${reason}.`);
  } catch (error) {
    byId("status").textContent = "";
    throw error;
  } finally {
    progress.hidden = true;
    submit.disabled = false;
  }
}

byId("unlock").addEventListener("submit", action(() => showVersions()));
byId("refit").addEventListener("submit", action(refit));
byId("rollback").addEventListener("click", action(() => switchTo("rollback")));
