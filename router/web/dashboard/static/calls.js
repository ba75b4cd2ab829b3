// Calls to /v1, as the person who is signed in.

export const meta = (name) => document.querySelector(`meta[name=${name}]`).content;
export const pause = (milliseconds) => new Promise((done) => setTimeout(done, milliseconds));

export async function call(route, method = "POST", body = undefined) {
  const url = new URL(route, location);
  url.searchParams.set("sender", meta("person"));
  const headers = { "X-CSRF-Token": meta("csrf"), "Content-Type": "application/json" };
  const response = await fetch(url, { method, headers, body: body && JSON.stringify(body) }).catch(() => {
    throw new Error("Nightdesk can't be reached. Try again.");
  });
  const answer = await response.json().catch(() => ({}));
  if (!response.ok) throw new Error(answer.detail ?? `Nightdesk answered ${response.status}.`);
  return answer;
}
