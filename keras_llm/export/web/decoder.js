// Generation: the model with its cache, the choice of a token, and tokens as text.

export class Decoder {
  constructor(ort, session, cache) {
    Object.assign(this, { ort, session, cache });
    this.reset();
  }

  reset() {
    this.tokens = [];
    this.past = {};
    for (const { input, shape } of this.cache) {
      const zeros = new Float32Array(shape.reduce((a, b) => a * b));
      this.past[input] = new this.ort.Tensor("float32", zeros, shape);
    }
  }

  // Gives the part of `prompt` that is still to be read. The cache serves only if it is a prefix.
  unread(prompt) {
    const held = this.tokens;
    if (held.length >= prompt.length || held.some((id, i) => id !== prompt[i])) this.reset();
    return prompt.slice(this.tokens.length);
  }

  // Appends `ids`, and gives the logits that follow them.
  async step(ids) {
    const row = (values) =>
      new this.ort.Tensor("int64", BigInt64Array.from(values, BigInt), [1, values.length]);
    const start = this.tokens.length;
    const outputs = await this.session.run({
      input_ids: row(ids),
      attention_mask: row(Array(start + ids.length).fill(1)),
      position_ids: row(ids.map((_, i) => start + i)),
      ...this.past,
    });
    for (const { input, output } of this.cache) this.past[input] = outputs[output];
    this.tokens.push(...ids);
    return outputs.logits.data.subarray(-outputs.logits.dims[2]);
  }
}

export function choose(logits, temperature, topK) {
  let best = 0;
  for (let id = 0; id < logits.length; id++) {
    if (Number.isNaN(logits[id])) throw new Error("its logits are not numbers.");
    if (logits[id] > logits[best]) best = id;
  }
  if (temperature === 0) return best;
  const least = topK > 0 && topK < logits.length ? logits.toSorted().at(-topK) : -Infinity;
  const weights = logits.map((x) => (x < least ? 0 : Math.exp((x - logits[best]) / temperature)));
  let rest = Math.random() * weights.reduce((a, b) => a + b);
  const drawn = weights.findIndex((weight) => (rest -= weight) < 0);
  return drawn < 0 ? best : drawn;
}

const [BREAK, OWN] = ["\uFDD0", "\uFDD1"]; // noncharacters, kept for a program's own use
const anyOf = (texts) =>
  texts.map((text) => text.replace(/[\\^$.*+?()[\]{}|]/g, "\\$&")).join("|") || "(?!)";

// Special tokens in a message are plain characters. They are broken up while the template runs,
// and the whole ones that it adds are then renamed, for a tokenizer that knows only the new names.
export class ChatEncoder {
  constructor(manifest, tokenizer, pipeline, Template) {
    Object.assign(this, { manifest, tokenizer, pipeline });
    this.template = new Template(manifest.template);
  }

  encode(messages) {
    const { typed, frame, trustedRoles } = this.manifest.controls;
    const barred = ({ role }) => anyOf(trustedRoles.includes(role) ? frame : typed);
    const options = { add_special_tokens: false };
    if (!messages.some((message) => new RegExp(barred(message)).test(message.content))) {
      return this.tokenizer.encode(this.render(messages), options).ids;
    }
    const broken = messages.map((message) => {
      const start = new RegExp(`(?=${barred(message)})[^]`, "gu");
      const content = message.content.replaceAll(OWN, "").replace(start, `$&${BREAK}`);
      return { ...message, content };
    });
    const text = this.render(broken).replace(new RegExp(anyOf(typed), "g"), `${OWN}$&`);
    return this.renaming().encode(text.replaceAll(BREAK, ""), options).ids;
  }

  render(messages) {
    const { specialTokens } = this.manifest;
    return this.template.render({ ...specialTokens, messages, add_generation_prompt: true });
  }

  renaming() {
    const typed = new Set(this.manifest.controls.typed);
    const added_tokens = this.pipeline.added_tokens.map((token) =>
      typed.has(token.content) ? { ...token, content: OWN + token.content } : token,
    );
    return (this.renamed ??= new this.tokenizer.constructor({ ...this.pipeline, added_tokens }, {}));
  }
}

// Gives out whole characters only: a Korean syllable or an emoji can span several tokens.
export class TextStream {
  constructor(tokenizer, prompt, skippedIds) {
    const skipped = new Set(skippedIds);
    const options = { skip_special_tokens: false, clean_up_tokenization_spaces: false };
    this.decode = (ids) => {
      const shown = ids.filter((id) => !skipped.has(id));
      return shown.length ? tokenizer.decode(shown, options) : "";
    };
    this.context = prompt;
    this.pending = [];
  }

  push(id) {
    this.pending.push(id);
    const text = this.held();
    if (!text || text.endsWith("\uFFFD")) return "";
    [this.context, this.pending] = [this.pending, []];
    return text;
  }

  // A token's leading space depends on what precedes it, so it is decoded after that.
  held() {
    const before = this.decode(this.context);
    const after = this.decode([...this.context, ...this.pending]);
    return after.startsWith(before) ? after.slice(before.length) : this.decode(this.pending);
  }
}
