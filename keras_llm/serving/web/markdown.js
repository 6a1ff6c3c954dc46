// The server turns Markdown into safe HTML, so that its page needs nothing from another site.

export async function renderer({ headers }) {
  return async (text) => {
    const response = await fetch("markdown", { method: "POST", headers, body: JSON.stringify({ text }) });
    if (!response.ok) throw new Error(`HTTP ${response.status}`);
    return (await response.json()).html;
  };
}
