// The images that wait to go with the next message. One is attached, pasted or dropped.

import { make } from "./make.js";

const MOST_BYTES = 20 * 2 ** 20; // as a data URL it is a third larger, and a request may have 32 MiB

export class Attachments {
  urls = [];
  isOn = false; // only a server's model takes images

  constructor(tray, picker, onchange, complain) {
    Object.assign(this, { tray, onchange, complain });
    picker.onchange = () => this.#read(picker.files).then(() => (picker.value = ""));
    const take = (event, { files }) => {
      if (!this.isOn || !files.length) return;
      event.preventDefault();
      this.#read(files);
    };
    document.onpaste = (event) => take(event, event.clipboardData);
    document.ondrop = (event) => take(event, event.dataTransfer);
    document.ondragover = (event) => {
      if (this.isOn && event.dataTransfer.types.includes("Files")) event.preventDefault();
    };
  }

  async #read(files) {
    for (const file of [...files]) {
      if (!file.type.startsWith("image/")) this.complain(`${file.name} is not an image.`);
      else if (file.size > MOST_BYTES) this.complain(`${file.name} is larger than 20 MiB.`);
      else {
        const reader = new FileReader();
        reader.readAsDataURL(file);
        await new Promise((resume) => (reader.onloadend = resume));
        if (reader.error) this.complain(`${file.name} could not be read.`);
        else this.set([...this.urls, reader.result]);
      }
    }
  }

  set(urls) {
    this.urls = urls;
    const remover = (src, index) => {
      const onclick = () => this.set(urls.filter((_, other) => other !== index));
      const ariaLabel = `Remove image ${index + 1}`;
      return make("button", { type: "button", ariaLabel, title: "Remove", onclick }, make("img", { src, alt: "" }));
    };
    this.tray.replaceChildren(...urls.map(remover));
    this.onchange();
  }
}

// A message's content, as OpenAI's API has it.
export function contentOf({ content, images = [] }) {
  const parts = images.map((url) => ({ type: "image_url", image_url: { url } }));
  return parts.length ? [...parts, { type: "text", text: content }] : content;
}
