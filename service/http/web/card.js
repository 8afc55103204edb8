// One image, and its answer or its error. Nothing that happens to one image can show on the card of another.

import { answerBody } from "./answer.js";
import { call, NoAnswer } from "./api.js";
import { byId, html, quiet } from "./dom.js";
import { served } from "./feeds.js";
import { chosenPolicy } from "./policy.js";
import { verdict } from "./verdict.js";
import { sentence } from "./words.js";

// A browser opens six connections to a host. Images take only some, so that the rest of the page stays current.
const MOST_AT_ONCE = 3;
// The service starts an error with the image's place and name in the upload, which the card already shows.
const IMAGE_NAME = /^image 0 \((['"])(\\.|(?!\1).)*\1\): /;

const waiting = [];
let running = 0;

async function inTurn(work) {
  if (running < MOST_AT_ONCE) running++;
  else await new Promise((start) => waiting.push(start));
  try {
    return await work();
  } finally {
    if (waiting.length) waiting.shift()();
    else running--;
  }
}

export class Card {
  #file;
  #preview;
  #words = html("div", { class: "verdict" });
  #body = html("div", { class: "body" });
  #answer = null;
  #turn = 0;

  constructor(file) {
    this.#file = file;
    // The service reads some formats, such as TIFF, that a browser cannot show.
    const error = ({ target }) => target.remove();
    this.#preview = html("img", { alt: "", loading: "lazy", src: URL.createObjectURL(file), error });
    const top = html("div", { class: "top" }, html("div", { class: "preview" }, this.#preview), this.#words);
    this.element = html("article", { "aria-label": file.name }, top, this.#body);
  }

  async ask() {
    const turn = ++this.#turn;
    const isLatest = () => turn === this.#turn;
    this.#answer = null;
    this.#show({ tone: "pending", headline: "Asking the model…" }, [html("progress", { "aria-hidden": "true" })]);
    try {
      const asked = await inTurn(() => isLatest() && this.#fetchAnswer());
      if (isLatest()) this.#showAnswer(asked);
    } catch (error) {
      if (isLatest()) this.#showError(error);
    }
  }

  isFromOtherVersion(version) {
    return this.#answer !== null && this.#answer.calibration.version !== version;
  }

  remove() {
    this.#turn++;
    URL.revokeObjectURL(this.#preview.src);
    this.element.remove();
  }

  #predict(query) {
    return call("POST", "v1/predict", { query, files: { files: this.#file } });
  }

  async #fetchAnswer() {
    const query = chosenPolicy();
    const answer = await this.#predict(query);
    // Someone may have activated another version since the page last looked. Catch up before showing its figures.
    if (answer.calibration.version !== served.value?.calibration.version) await served.refresh();
    if (!served.value) throw served.error;
    return { answer, model: { ...served.value, ...query } };
  }

  /** `model` is the service's description, with the user's choices in place of its settings. */
  #showAnswer({ answer, model }) {
    this.#answer = answer;
    const uncalibrated = async () => (await this.#predict({ calibrated: false })).predictions[0];
    this.#show(verdict(answer, model), answerBody(answer, model, uncalibrated));
  }

  #showError(error) {
    const reason = sentence(error.message.replace(IMAGE_NAME, ""));
    const mayPass = error instanceof NoAnswer || error.status >= 500;
    const retry = mayPass ? [html("button", { click: () => this.ask() }, "Try again")] : [];
    this.#show({ tone: "failed", headline: "There is no answer for this file.", reason }, retry);
  }

  #show({ tone, headline, reason = "" }, body) {
    const { name } = this.#file;
    this.element.className = tone;
    this.element.ariaBusy = String(tone === "pending");
    this.#words.replaceChildren(html("h3", {}, headline), html("p", {}, reason), quiet(name));
    this.#body.replaceChildren(...body);
    byId("announcement").textContent = `${name}: ${headline} ${reason}`;
  }
}
