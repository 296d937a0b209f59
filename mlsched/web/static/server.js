// Calling the dashboard's server, and the login that goes with each call.

// Not a cookie: no other site can have it sent, and no other port of this host gets it.
const TOKEN = "mlsched-token";
// A login's key is good only for ending it, so it can be kept until the server has heard.
const [KEY, ENDING] = ["mlsched-key", "mlsched-ending-"];
const [ANSWER_MS, RETRY_MS] = [30000, 500];

export async function call(path, fields) {
  const token = localStorage.getItem(TOKEN);
  const headers = { "Content-Type": "application/json", ...(token && { Authorization: `Bearer ${token}` }) };
  const sending = fields && { method: "POST", body: JSON.stringify(fields) };
  try {
    const answer = await fetch(`api/${path}`, { headers, signal: AbortSignal.timeout(ANSWER_MS), ...sending });
    return { status: answer.status, data: await answer.json() };
  } catch {
    return { status: 503, data: { error: "the dashboard's server does not answer" } };
  }
}

export const isLoggedIn = () => localStorage.getItem(TOKEN) !== null;

// Returns the error, if there is one.
export async function logIn(fields) {
  const { data } = await call("login", fields);
  if (data.token) {
    localStorage.setItem(KEY, data.key);
    localStorage.setItem(TOKEN, data.token);
  }
  return data.error;
}

// Forgets the token at once. Resolves to whether the server has ended the login yet.
export function logOut() {
  localStorage.setItem(ENDING + localStorage.getItem(KEY), "");
  for (const name of [TOKEN, KEY]) localStorage.removeItem(name);
  return endLogins();
}

async function endLogins() {
  for (const name of Object.keys(localStorage).filter((each) => each.startsWith(ENDING))) {
    if ((await call("logout", { key: name.slice(ENDING.length) })).status >= 500) {
      setTimeout(endLogins, RETRY_MS);
      return false;
    }
    localStorage.removeItem(name);
  }
  return true;
}

endLogins();
