// What the page knows about the service. It is read again and again, since anyone can change it at any time.

import { call } from "./api.js";

const POLL_MS = 5000;
const RETRY_MS = 2000;

export class Feed {
  /** The latest value that was read. It is kept while reading fails. */
  value = null;
  /** Why the latest read failed, or null if it worked. */
  error = null;
  #read;
  #listeners = [];
  #started = 0;
  #newest = 0;

  constructor(read) {
    this.#read = read;
    this.#poll();
    document.addEventListener("visibilitychange", () => document.hidden || this.refresh());
  }

  /** Call `listener` with the value after each attempt to read it. */
  subscribe(listener) {
    this.#listeners.push(listener);
  }

  async refresh() {
    const turn = ++this.#started;
    const outcome = await this.#read().then(
      (value) => ({ value, error: null }),
      (error) => ({ error }),
    );
    if (turn < this.#newest) return; // A later read has overtaken this one.
    this.#newest = turn;
    Object.assign(this, outcome);
    for (const listener of this.#listeners) listener(this.value);
  }

  async #poll() {
    try {
      if (!document.hidden) await this.refresh();
    } finally {
      setTimeout(() => this.#poll(), this.error ? RETRY_MS : POLL_MS);
    }
  }
}

export const served = new Feed(() => call("GET", "v1/model"));
export const monitor = new Feed(() => call("GET", "v1/monitor"));

/** The approach that the service uses when a request names none. */
export const defaultApproach = (calibration) => Math.max(...calibration.approaches);
