// Put numbers into words.

/** A measured share. It is never rounded to 0% or 100%, since those would claim certainty. */
export function percent(share) {
  if (share > 0 && share < 0.001) return "under 0.1%";
  if (share > 0.999 && share < 1) return "over 99.9%";
  return `${(100 * share).toFixed(1)}%`;
}

/** A model's probability. Arithmetic can round one to exactly 0 or 1, but no model is ever certain. */
export const chance = (probability) => percent(Math.min(Math.max(probability, 1e-9), 1 - 1e-9));

/** A share that somebody chose, such as the error allowed. It is shown exactly. */
export const setting = (share) => `${Number((100 * share).toPrecision(6))}%`;

export const count = (number, one, many = `${one}s`) => `${number.toLocaleString("en")} ${number === 1 ? one : many}`;

/** The service's messages start in lower case and have no full stop. */
export const sentence = (text) => text[0].toUpperCase() + text.slice(1) + (/[.…]$/.test(text) ? "" : ".");

/** Why a version was made, less what only API callers need: how to activate it, and the query in a format 1 store. */
export const finding = (reason) => sentence(reason.split(". To use it anyway")[0].replace(/^activate=\w+; /, ""));

/** Where a score lies among those of the validation images. `higher` and `lower` are comparatives. */
export function rank(percentile, higher = "Higher", lower = "Lower") {
  const [word, share] = percentile >= 0.5 ? [higher, percentile] : [lower, 1 - percentile];
  return `${word} than ${share >= 0.995 ? "almost all" : `${Math.round(100 * share)}%`} of the validation images.`;
}
