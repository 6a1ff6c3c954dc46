// The messages, as they are shown. Text reaches the document as text, or as a renderer's safe HTML.

const PAUSE = 60; // milliseconds between two drawings of a reply, which take time from the model

const make = (tag, fields, ...children) => {
  const node = Object.assign(document.createElement(tag), fields);
  node.append(...children);
  return node;
};

export class Conversation {
  messages = []; // { role, content, reasoning, note }
  #views = new WeakMap();
  #render = null;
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
    if (message.role === "user") node.textContent = message.content;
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

  useMarkdown(render) {
    this.#render = render;
    for (const message of this.messages) {
      this.#views.get(message).shown = "";
      this.show(message);
    }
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
      const text = (view.shown = message.content);
      const html = await this.#render?.(text).catch(() => undefined);
      patch(view.body, html === undefined ? [make("p", { className: "plain" }, text)] : blocksOf(html));
      this.#follow();
      await new Promise((resume) => setTimeout(resume, PAUSE));
    }
    view.node.ariaBusy = null;
  }

  #follow() {
    if (this.#following) this.log.scrollTop = this.log.scrollHeight;
  }
}

function blocksOf(html) {
  const { content } = make("template", { innerHTML: html });
  for (const link of content.querySelectorAll("a")) {
    Object.assign(link, { target: "_blank", rel: "noopener noreferrer" });
  }
  for (const code of content.querySelectorAll("pre")) {
    const frame = make("figure", {}, make("button", { className: "copy", type: "button" }, "Copy"));
    code.replaceWith(frame);
    frame.append(Object.assign(code, { tabIndex: 0 }));
  }
  return [...content.children];
}

// Blocks that have not changed stay, and so do a selection and a scroll position in them.
function patch(parent, blocks) {
  blocks.forEach((block, index) => {
    const old = parent.children[index];
    if (!old) parent.append(block);
    else if (old.matches("figure") && block.matches("figure")) {
      const [code, text] = [old.querySelector("code"), block.lastChild.textContent];
      if (code.textContent !== text) code.textContent = text;
    } else if (!old.isEqualNode(block)) old.replaceWith(block);
  });
  while (parent.children.length > blocks.length) parent.lastChild.remove();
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
