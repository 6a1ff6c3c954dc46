// The messages, as they are shown.

import { make } from "./make.js";
import { render } from "./markdown.js";

const PAUSE = 60; // milliseconds between two drawings of a reply, which take time from the model

export class Conversation {
  messages = []; // { role, content, images, reasoning, note }
  #views = new WeakMap();
  #following = true;

  constructor(log) {
    this.log = log;
    // Only scrolling up ends the following. A window that gets shorter does not.
    let last = 0;
    log.onscroll = () => {
      const atEnd = log.scrollHeight - log.scrollTop - log.clientHeight < 24;
      if (atEnd || log.scrollTop < last) this.#following = atEnd;
      last = log.scrollTop;
    };
    new ResizeObserver(() => this.#follow()).observe(log);
    log.onclick = ({ target }) => target.matches(".copy") && copy(target);
  }

  add(message) {
    this.messages.push(message);
    const node = make(message.role === "user" ? "p" : "div", { className: message.role, dir: "auto" });
    const body = make("div", { className: "answer" });
    const picture = (src) => make("img", { src, alt: "An attached image", onload: () => this.#follow() });
    if (message.role === "user") node.append(...(message.images ?? []).map(picture), message.content);
    else node.append(body);
    this.#views.set(message, { node, body, shown: "" });
    this.log.append(node);
    this.#following = true;
    this.show(message);
    return message;
  }

  // Takes away the messages from `start` on, and gives them.
  cut(start) {
    const removed = this.messages.splice(start);
    for (const message of removed) this.#views.get(message).node.remove();
    return removed;
  }

  async show(message) {
    const view = this.#views.get(message);
    if (message.reasoning) {
      const summary = make("summary", {}, "Reasoning");
      view.thought ??= view.node.insertBefore(make("details", { open: true }, summary, ""), view.body);
      view.thought.lastChild.data = message.reasoning;
    }
    if (message.note && !view.note) {
      view.note = view.node.appendChild(make("small", { className: "note" }, message.note));
    }
    this.#follow();
    if (view.node.ariaBusy || message.role === "user") return;
    view.node.ariaBusy = "true";
    while (view.shown !== message.content) {
      patch(view.body, render((view.shown = message.content)));
      this.#follow();
      await new Promise((resume) => setTimeout(resume, PAUSE));
    }
    view.node.ariaBusy = null;
  }

  #follow() {
    if (this.#following) this.log.scrollTop = this.log.scrollHeight;
  }
}

// Blocks that have not changed stay, and so do a selection and a scroll position in them.
function patch(parent, blocks) {
  const hadFocus = parent.contains(document.activeElement);
  blocks.forEach((block, index) => {
    const old = parent.children[index];
    if (!old) parent.append(block);
    else if (old.matches("figure") && block.matches("figure")) {
      for (const part of ["figcaption", "code"]) {
        const [node, text] = [old.querySelector(part), block.querySelector(part).textContent];
        if (node.textContent !== text) node.textContent = text;
      }
    } else if (!old.isEqualNode(block)) old.replaceWith(block);
  });
  while (parent.children.length > blocks.length) parent.lastChild.remove();
  if (hadFocus && !parent.contains(document.activeElement)) parent.closest("[role=log]").focus();
}

async function copy(button) {
  const code = button.nextSibling;
  try {
    await navigator.clipboard.writeText(code.textContent);
    button.textContent = "Copied";
  } catch {
    getSelection().selectAllChildren(code); // plain HTTP from another machine has no clipboard
    button.textContent = document.execCommand("copy") ? "Copied" : "Selected";
  }
  setTimeout(() => (button.textContent = "Copy"), 1500);
}
