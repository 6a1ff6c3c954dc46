// Fetches a file, or says plainly which one failed, and why.

export async function get(address, options) {
  const name = new URL(address, location).pathname.split("/").at(-1);
  const attempt = (more) =>
    fetch(address, { ...options, ...more }).catch(() => {
      throw new Error(`${name} could not be downloaded. Check the connection.`);
    });
  let response = await attempt();
  if (!response.ok) response = await attempt({ cache: "reload" }); // a cache may have kept the failure
  if (response.status === 404) throw new Error(`${name} is missing from the server.`);
  if (!response.ok) throw new Error(`${name} could not be downloaded (HTTP ${response.status}).`);
  return response;
}

// A failed import names no cause and is never tried again, so the file is fetched first.
export async function getModule(address) {
  await (await get(address)).arrayBuffer();
  return import(new URL(address, location).href);
}
