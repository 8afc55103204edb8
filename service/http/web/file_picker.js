// Choose one file, by a dialogue or a drop. Unlike a bare file input, it can be emptied, or given the same file again.

import { html, onFilesChosen } from "./dom.js";

export class FilePicker {
  file = null;
  #name = html("span", { class: "name" });
  #remove;

  constructor(place, title) {
    const input = html("input", { type: "file", class: "unseen", "aria-label": title });
    const click = () => {
      this.#hold(null);
      input.focus();
    };
    this.#remove = html(
      "button",
      { type: "button", "aria-label": `Remove the ${title.toLowerCase()}`, click },
      "Remove",
    );
    place.classList.add("picker");
    place.append(html("label", {}, title, input, this.#name), this.#remove);
    onFilesChosen(input, ([file]) => this.#hold(file));
    place.addEventListener("drop", (event) => {
      event.preventDefault();
      event.stopPropagation();
      this.#hold(event.dataTransfer.files[0] ?? this.file);
    });
    this.#hold(null);
  }

  #hold(file) {
    this.file = file;
    this.#name.textContent = file?.name ?? "Choose a file…";
    this.#remove.hidden = !file;
  }
}
