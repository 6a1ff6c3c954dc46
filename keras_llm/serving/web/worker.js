// Gets replies from the server. It tells the page what the exported page's worker does.

const send = (type, fields) => postMessage({ ...fields, type });
let manifest, request;

const ask = (path, options) =>
  fetch(path, options).catch((error) => {
    throw error.name === "AbortError" ? error : new Error("the server does not answer.");
  });

async function load({ key }) {
  const headers = { "Content-Type": "application/json", Authorization: `Bearer ${key}` };
  const response = await ask("web.json", { headers });
  if (response.status === 401) return send("locked");
  manifest = { ...(await response.json()), headers, welcome: "The model runs on the server." };
  send("manifest", manifest);
  send("ready");
}

async function* linesOf(response) {
  const reader = response.body.pipeThrough(new TextDecoderStream()).getReader();
  for (let rest = "", read; !(read = await reader.read()).done; ) {
    const lines = (rest + read.value).split("\n");
    rest = lines.pop();
    yield* lines;
  }
}

async function reply({ messages, temperature, topK }) {
  const [path, asked] = manifest.template
    ? ["v1/chat/completions", { messages }]
    : ["v1/completions", { prompt: messages.at(-1).content, max_tokens: 1024 }];
  const body = JSON.stringify({ ...asked, temperature, top_k: topK, stream: true, return_progress: true });
  const { signal } = (request = new AbortController());
  const response = await ask(path, { method: "POST", headers: manifest.headers, body, signal });
  if (!response.ok) return send("refused", { reason: (await response.json()).error.message });
  let [made, first] = [0, 0];
  for await (const line of linesOf(response)) {
    const [, read, total] = line.match(/^: read (\d+) of (\d+)/) ?? [];
    if (total) send("reading", { read: Number(read), total: Number(total) });
    if (!line.startsWith("data: {")) continue;
    const { error, choices } = JSON.parse(line.slice(6));
    if (error) throw new Error(error.message);
    const { delta, text, finish_reason } = choices[0];
    first ||= performance.now();
    const speed = (1000 * made++) / (performance.now() - first);
    send("text", { piece: delta?.content ?? text, reasoning: delta?.reasoning_content, speed });
    if (finish_reason) return send("done", { cut: finish_reason === "length" });
  }
  throw new Error("the connection was lost.");
}

const handlers = { load, reply, stop: async () => request?.abort() };
onmessage = ({ data }) =>
  handlers[data.type](data).catch((error) =>
    error.name === "AbortError" ? send("done") : send("failed", { reason: error.message }),
  );
