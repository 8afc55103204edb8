// Take images from the user, give each a card, and keep the cards in step with the menus and the active version.

import { Card } from "./card.js";
import { byId, onFilesChosen } from "./dom.js";
import { served } from "./feeds.js";
import { onPolicyChange } from "./policy.js";
import { sampleButtons } from "./samples.js";

let cards = [];

function add(files) {
  if (!files.length || byId("try").hidden) return;
  const added = files.map((file) => new Card(file));
  cards = [...added, ...cards];
  byId("answers").prepend(...added.map((card) => card.element));
  byId("answer-bar").hidden = false;
  for (const card of added) card.ask();
  added[0].element.scrollIntoView({ block: "nearest" });
}

function clear() {
  for (const card of cards) card.remove();
  cards = [];
  byId("answer-bar").hidden = true;
  byId("image").focus();
}

onFilesChosen(byId("image"), add);
byId("samples").append(...sampleButtons((file) => add([file])));
byId("clear").addEventListener("click", clear);

// The whole page takes drops, since a browser would otherwise leave it to open a file that missed the target.
document.addEventListener("dragover", (event) => event.preventDefault());
document.addEventListener("drop", (event) => {
  if (!event.dataTransfer.files.length) return;
  event.preventDefault();
  add([...event.dataTransfer.files]);
});
document.addEventListener("paste", (event) => add([...event.clipboardData.files]));

onPolicyChange(() => {
  for (const card of cards) card.ask();
});
served.subscribe((model) => {
  for (const card of cards) if (model && card.isFromOtherVersion(model.calibration.version)) card.ask();
});
