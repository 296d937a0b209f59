// Fetching the current page again and again, logging in, and cancelling.

import { nodes, timeline, usage } from "./cluster.js";
import { h, patch } from "./dom.js";
import { job, queue, services } from "./jobs.js";
import { empty, here, route } from "./parts.js";
import { sweep, sweeps } from "./sweeps.js";

const PAGES = { queue, job, nodes, timeline, sweeps, sweep, services, usage };
const SECTIONS = { job: "queue", sweep: "sweeps" };
const REFRESH_MS = 2000;
// Not a cookie: no other site can have it sent, and no other port of this host gets it.
const TOKEN = "mlsched-token";

const find = (selector) => document.querySelector(selector);
const [main, login] = [find("main"), find("#login")];
let [timer, latest, shownPage] = [0, 0, ""];

async function call(path, fields) {
  const token = localStorage.getItem(TOKEN);
  const headers = { "Content-Type": "application/json", ...(token && { Authorization: `Bearer ${token}` }) };
  try {
    const answer = await fetch(`api/${path}`, { headers, ...(fields && { method: "POST", body: JSON.stringify(fields) }) });
    return { status: answer.status, data: await answer.json() };
  } catch {
    return { status: 503, data: { error: "the dashboard's server does not answer" } };
  }
}

function complain(text) {
  Object.assign(find("#problem"), { textContent: text ?? "", hidden: !text });
}

function show(page, content) {
  const log = find(".log");
  const isAtEnd = !log || log.scrollHeight - log.scrollTop - log.clientHeight < 30;
  if (page !== shownPage) main.replaceChildren();
  patch(main, h("div", null, content));
  if (page !== shownPage) scrollTo(0, 0);
  if (isAtEnd || page !== shownPage) find(".log")?.scrollTo(0, 1e9);
  shownPage = page;
}

async function refresh() {
  clearTimeout(timer);
  const mine = ++latest;
  const { page, query } = route();
  const name = Object.hasOwn(PAGES, page) ? page : "queue";
  const { status, data } = await call(`${name}?${new URLSearchParams(query)}`);
  if (mine !== latest) return;
  if (status === 401 && localStorage.getItem(TOKEN)) {
    localStorage.removeItem(TOKEN);
    return refresh();
  }
  login.hidden = status !== 401;
  find("#logout").hidden = !localStorage.getItem(TOKEN);
  if (status === 401) {
    find("#user").textContent = "";
    return show("", []);
  }
  timer = setTimeout(() => document.hidden || refresh(), REFRESH_MS);
  if (status >= 500) return complain(`Not up to date: ${data.error}. Trying again.`);
  complain(data.about?.problem);
  if (data.about) find("#user").textContent = data.about.user;
  document.title = `${query.id ?? name} · mlsched`;
  for (const tab of document.querySelectorAll("nav a")) {
    tab.setAttribute("aria-current", tab.hash === `#/${SECTIONS[name] ?? name}`);
  }
  // A chart is in the wider of two columns, or on a narrow screen in the only one.
  const width = Math.round(main.clientWidth * (main.clientWidth > 900 ? 0.58 : 1)) - 64;
  show(`${name} ${query.id} ${query.page}`, status === 200 ? PAGES[name](data, width) : empty(data.error));
}

main.addEventListener("click", async ({ target }) => {
  const id = target.dataset.cancel;
  if (id && confirm(`Cancel ${id}?`)) {
    const { data } = await call("cancel", { id });
    if (data.error) alert(data.error);
    refresh();
  }
});

main.addEventListener("input", ({ target }) => location.replace(here({ [target.name]: target.value })));

login.addEventListener("submit", async (event) => {
  event.preventDefault();
  const { data } = await call("login", Object.fromEntries(new FormData(login)));
  complain(data.error);
  if (data.token) {
    localStorage.setItem(TOKEN, data.token);
    login.reset();
    refresh();
  }
});

find("#logout").addEventListener("click", async () => {
  await call("logout", {});
  localStorage.removeItem(TOKEN);
  refresh();
});

addEventListener("hashchange", refresh);
document.addEventListener("visibilitychange", () => document.hidden || refresh());
refresh();
