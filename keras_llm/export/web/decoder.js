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

// Gives out whole characters only: a Korean syllable or an emoji can span several tokens.
export class TextStream {
  constructor(tokenizer, prompt) {
    const options = { skip_special_tokens: true, clean_up_tokenization_spaces: false };
    this.decode = (ids) => (ids.length ? tokenizer.decode(ids, options) : "");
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
