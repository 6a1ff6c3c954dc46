// Markdown as safe HTML. Markup stays text, and an image would fetch an address that the model chose.

import { getModule } from "./get.js";

export async function renderer({ libraries }) {
  const { default: MarkdownIt } = await getModule(libraries["markdown-it.esm.min.mjs"]);
  const markdown = new MarkdownIt({ html: false, breaks: true }).disable("image");
  return async (text) => markdown.render(text);
}
