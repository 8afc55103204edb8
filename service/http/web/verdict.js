// The decision about one image, in a plain sentence, with its reason.

import { chance, setting } from "./words.js";

export function verdict({ calibration, predictions: [{ label, confidence, decision, ood }] }, model) {
  const guess = `“${label}” (${chance(confidence)})`;
  const allowed = setting(model.max_error);
  if (!ood) {
    return {
      tone: "undecided",
      headline: "There is no decision, as the model is not calibrated.",
      reason: `Its best guess is ${guess}, but nothing yet shows how far that figure can be trusted.`,
    };
  }
  if (!decision) {
    return {
      tone: ood.flagged ? "flagged" : "undecided",
      headline: ood.flagged ? "Be wary: the model is unusually unsure." : `The best guess is “${label}”.`,
      reason:
        `The model gives “${label}” a chance of ${chance(confidence)}. ` +
        `Version ${calibration.version} has no error bound, so it cannot say whether to accept that. A refit adds one.`,
    };
  }
  if (decision === "accept") {
    return {
      tone: "accepted",
      headline: `Accept this answer: “${label}”.`,
      reason: `The model is ${chance(confidence)} sure. At most ${allowed} of accepted answers should be wrong.`,
    };
  }
  if (ood.flagged) {
    return {
      tone: "flagged",
      headline: "Review this: the image is unfamiliar.",
      reason: `The model guesses ${guess}, but it was not checked on images like this.`,
    };
  }
  const table = model.calibration.guarantees?.[calibration.approach]?.accept ?? [];
  if (table.some((row) => row.max_error === model.max_error && !row.share_accepted)) {
    return {
      tone: "review",
      headline: "Review this: nothing can be accepted yet.",
      reason: `The best guess is ${guess}, but the validation set cannot prove an error as low as ${allowed}.`,
    };
  }
  return {
    tone: "review",
    headline: "Review this: the model is not sure enough.",
    reason: `Its best guess is ${guess}. That is too doubtful to keep the error within ${allowed}.`,
  };
}
