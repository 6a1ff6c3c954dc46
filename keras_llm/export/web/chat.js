// The page. The model runs in worker.js. Text only ever reaches the document as a text node.

const element = (id) => document.getElementById(id);
const [log, input] = [element("messages"), element("input")];

let worker;
let ready = false;
let messages = [];
let reply = null; // the bubble that is being written

function say(text, problem = false) {
  element("status").textContent = text;
  element("status").classList.toggle("problem", problem);
}

function refresh() {
  element("send").disabled = !ready;
  element("send").hidden = reply !== null;
  element("stop").hidden = reply === null;
  log.ariaBusy = String(reply !== null);
}

function addBubble(role, text) {
  const bubble = Object.assign(document.createElement("p"), { className: role, dir: "auto" });
  bubble.textContent = text;
  log.append(bubble);
  log.scrollTop = log.scrollHeight;
  return bubble;
}

function finishReply() {
  reply = null;
  refresh();
  if (document.activeElement === document.body) input.focus();
}

// Takes back a message that got no reply, so that it can be edited.
function withdraw() {
  if (reply?.isConnected) {
    input.value ||= messages.at(-1).content;
    messages.pop();
    reply.previousSibling.remove();
    reply.remove();
  }
  finishReply();
}

const handlers = {
  manifest({ name, temperature, topK, template }) {
    document.title = element("name").textContent = name;
    element("temperature").value ||= temperature;
    element("top-k").value ||= topK;
    if (!template) input.placeholder = "Text to continue (this is not a chat model)";
  },
  progress({ loaded, total }) {
    element("progress").value = loaded / total;
    say(`Downloading ${(loaded / 1e6).toFixed(0)} of ${(total / 1e6).toFixed(0)} MB`);
  },
  starting: () => say("Starting the model…"),
  ready({ cached }) {
    ready = element("progress").hidden = true;
    say(cached ? "Ready. The model came from this browser's cache." : "Ready.");
    refresh();
  },
  text({ piece, speed }) {
    const following = log.scrollHeight - log.scrollTop - log.clientHeight < 48;
    if (piece) reply.append(piece);
    if (following) log.scrollTop = log.scrollHeight;
    if (speed) element("speed").textContent = `${speed.toFixed(1)} tokens/s`;
  },
  done({ full }) {
    if (reply.isConnected) {
      messages.push({ role: "assistant", content: reply.textContent });
      if (full) say(`The context of ${full} tokens is full. Start a new chat.`, true);
    }
    finishReply();
  },
  refused({ reason }) {
    say(reason, true);
    withdraw();
  },
  failed({ reason }) {
    say(`${ready ? "The model failed" : "The model could not be loaded"}: ${reason}`, true);
    ready = element("retry").hidden = false;
    element("progress").hidden = true;
    withdraw();
  },
};

// A new worker each time: a module that failed to load is never fetched again by the same one.
function start() {
  worker?.terminate();
  element("retry").hidden = true;
  element("progress").hidden = false;
  say("Loading…");
  worker = new Worker("worker.js", { type: "module" });
  worker.onmessage = ({ data }) => handlers[data.type](data);
  worker.onerror = (event) => handlers.failed({ reason: event.message ?? "a script is missing." });
}

element("composer").onsubmit = (event) => {
  event.preventDefault();
  if (!ready || reply || !input.value.trim()) return;
  messages.push({ role: "user", content: input.value });
  addBubble("user", input.value);
  reply = addBubble("assistant", "");
  input.value = "";
  say("");
  refresh();
  const [temperature, topK] = ["temperature", "top-k"].map((id) => element(id).valueAsNumber);
  worker.postMessage({ type: "reply", messages, temperature, topK });
};

input.onkeydown = (event) => {
  // Safari ends a composition before its Enter arrives, and marks that key with 229.
  const composing = event.isComposing || event.keyCode === 229;
  if (event.key === "Enter" && !event.shiftKey && !composing) {
    event.preventDefault();
    element("composer").requestSubmit();
  }
};

const stop = () => worker.postMessage({ type: "stop" });
element("stop").onclick = stop;
document.onkeydown = (event) => {
  if (event.key === "Escape" && !event.isComposing) stop();
};
element("retry").onclick = start;
element("new-chat").onclick = () => {
  stop();
  messages = [];
  log.replaceChildren();
  if (ready) say("");
  input.focus();
};

start();
