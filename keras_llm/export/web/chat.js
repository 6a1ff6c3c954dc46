// The page's controls. worker.js gets the replies: from a model in this browser, or from a server.

import { Attachments, contentOf } from "./attachments.js";
import { Conversation } from "./conversation.js";
import { failureOf, get } from "./get.js";

const STORE = `keras-llm ${location.pathname}`;
const PATIENCE = 10_000; // milliseconds with no news of a download
const element = (id) => document.getElementById(id);
const [input, key, progress] = ["input", "key", "progress"].map(element);
const settings = ["temperature", "top-k"].map(element);
const conversation = new Conversation(element("messages"));
const attachments = new Attachments(element("attached"), element("picker"), save, (text) => say(text, true));

let worker, watchdog;
let ready = false;
let reply = null; // the message that is being written
let stopping = false;

function say(text, problem = false) {
  element("status").textContent = text;
  element("status").classList.toggle("problem", problem);
}

// A control that goes away hands the focus to the message box.
function show(id, isShown) {
  if (!isShown && element(id).contains(document.activeElement)) input.focus();
  element(id).hidden = !isShown;
}

// Send and Stop lie apart, so the second click of a double one cannot land on the other.
function refresh() {
  show("send", reply === null);
  show("stop", reply !== null);
  element("send").disabled = !ready;
  conversation.log.ariaBusy = String(reply !== null);
  // A click can leave the focus nowhere: in Safari, or as the second of a double one.
  if (document.activeElement === document.body) input.focus();
}

// Each tab keeps its own conversation, draft and key, and the settings that were changed.
// A reply that a reload cuts short says so.
function save() {
  const messages = conversation.messages.map((m) => (m === reply ? { ...m, note: "Stopped" } : m));
  const changed = settings.filter((field) => field.value !== field.defaultValue);
  const chosen = Object.fromEntries(changed.map(({ id, value }) => [id, value]));
  try {
    const state = { messages, draft: input.value, images: attachments.urls, key: key.value, chosen };
    sessionStorage.setItem(STORE, JSON.stringify(state));
    onbeforeunload = null;
  } catch {
    // There is no room, or storage is off. The browser then asks before it leaves the page.
    onbeforeunload = () => (messages.length || input.value ? false : undefined);
  }
}

function restore() {
  try {
    const saved = JSON.parse(sessionStorage.getItem(STORE));
    input.value ||= saved.draft;
    key.value = saved.key;
    for (const message of saved.messages) conversation.add(message);
    for (const field of settings) if (saved.chosen?.[field.id]) field.value = saved.chosen[field.id];
    attachments.set(saved.images ?? []);
  } catch {
    // Nothing was saved.
  }
}

function finishReply(note) {
  if (reply) conversation.show(Object.assign(reply, { note }));
  [reply, stopping, progress.hidden] = [null, false, true];
  refresh();
  save();
}

// A message that got no reply goes back into the box, before whatever has been typed since.
function withdraw(note = "Failed") {
  if (conversation.messages.includes(reply) && !reply.content && !reply.reasoning) {
    const [{ content, images = [] }] = conversation.cut(-2);
    attachments.set([...images, ...attachments.urls]);
    input.setRangeText(input.value ? `${content}\n` : content, 0, 0, input.value ? "preserve" : "end");
  }
  finishReply(note);
}

function awaitDownload() {
  clearTimeout(watchdog);
  show("retry", false);
  watchdog = setTimeout(() => {
    say("The download has stalled. Wait, or check the connection and retry.", true);
    show("retry", true);
  }, PATIENCE);
}

const handlers = {
  manifest({ name, temperature, topK, template, images, welcome }) {
    show("attach", (attachments.isOn = Boolean(images)));
    document.title = element("name").textContent = name;
    element("temperature").defaultValue = temperature;
    element("top-k").defaultValue = topK;
    show("unlock", false);
    conversation.log.dataset.welcome = welcome;
    if (!template) input.placeholder = "Text to continue (this is not a chat model)";
    awaitDownload();
  },
  locked() {
    const refusal = ready ? "The server's key has changed." : "That key is wrong.";
    say(key.value ? refusal : "This server needs its API key.", true);
    ready = false;
    withdraw();
    show("unlock", true);
    key.focus();
    key.select();
  },
  progress({ loaded, total }) {
    progress.value = loaded / total;
    say(`Downloading ${(loaded / 1e6).toFixed(0)} of ${(total / 1e6).toFixed(0)} MB`);
    awaitDownload();
  },
  receiving() {
    say("Downloading ONNX Runtime");
    awaitDownload();
  },
  starting: () => say("Starting the model…"),
  ready({ cached }) {
    ready = progress.hidden = true;
    say(cached ? "Ready. The model came from this browser's cache." : "Ready.");
    refresh();
  },
  reading({ read, total }) {
    if (total - read < 64 && progress.hidden) return;
    Object.assign(progress, { value: read / total, hidden: false });
    say(`Reading ${read.toLocaleString()} of ${total.toLocaleString()} tokens`);
  },
  text({ piece = "", reasoning = "", speed }) {
    if (!progress.hidden) say("");
    progress.hidden = true;
    reply.content += piece;
    reply.reasoning += reasoning;
    conversation.show(reply);
    if (speed < Infinity) element("speed").textContent = `${speed.toFixed(1)} tokens/s`;
  },
  done({ full, cut }) {
    const isShown = conversation.messages.includes(reply);
    say(full && isShown ? `The context of ${full} tokens is full. Start a new chat.` : "", true);
    finishReply(stopping ? "Stopped" : cut ? "Cut short: it reached its length limit" : undefined);
  },
  refused({ reason }) {
    say(reason, true);
    withdraw();
  },
  failed({ reason }) {
    say(`${ready ? "The model failed" : "The model could not be loaded"}: ${reason}`, true);
    ready = false;
    show("retry", true);
    withdraw();
  },
  // Sending again is a retry too, so a page that was ready stays so.
  lost({ reason }) {
    say(`${reason} Check the connection, and retry.`, true);
    show("retry", true);
    withdraw("Cut short: the connection was lost");
  },
};

function handle(event) {
  clearTimeout(watchdog);
  show("retry", false);
  handlers[event.type](event);
}

// A new worker each time: a module that failed to load is never fetched again by the same one.
function start() {
  worker?.terminate();
  ready = progress.hidden = false;
  say("Loading…");
  refresh();
  awaitDownload();
  worker = new Worker("worker.js", { type: "module" });
  worker.onmessage = ({ data }) => handle(data);
  worker.onerror = async ({ message }) => {
    const unexplained = () => new Error(message ?? "worker.js could not be run.");
    handle(failureOf(await get("worker.js").then(unexplained, (error) => error)));
  };
  worker.postMessage({ type: "load", key: key.value });
}

element("composer").onsubmit = (event) => {
  event.preventDefault();
  if (!ready || reply || !(input.value.trim() || attachments.urls.length)) return;
  conversation.add({ role: "user", content: input.value, images: attachments.urls });
  attachments.set([]);
  const messages = conversation.messages.map((m) => ({ role: m.role, content: contentOf(m) }));
  reply = conversation.add({ role: "assistant", content: "", reasoning: "" });
  input.value = "";
  say("");
  show("retry", false);
  refresh();
  save();
  const [temperature, topK] = settings.map((field) => field.valueAsNumber);
  worker.postMessage({ type: "reply", messages, temperature, topK });
};

element("composer").oninput = onpagehide = save;
input.onkeydown = (event) => {
  // Safari ends a composition before its Enter arrives, and marks that key with 229.
  const composing = event.isComposing || event.keyCode === 229;
  if (event.key === "Enter" && !event.shiftKey && !composing) {
    event.preventDefault();
    element("composer").requestSubmit();
  }
};

function stop() {
  stopping = reply !== null;
  if (stopping) worker.postMessage({ type: "stop" });
}

element("attach").onclick = () => element("picker").click();
element("stop").onclick = stop;
document.onkeydown = (event) => {
  if (event.key === "Escape" && !event.isComposing) stop();
};
element("retry").onclick = start;
element("unlock").onsubmit = (event) => {
  event.preventDefault();
  start();
};
element("new-chat").onclick = () => {
  stop();
  conversation.cut(0);
  save();
  if (ready) say("");
  input.focus();
};

restore();
start();
