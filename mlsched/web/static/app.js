// Fetching the current page again and again, logging in, and cancelling.

import { nodes, timeline, usage } from "./cluster.js";
import { h, patch } from "./dom.js";
import { job, queue, services } from "./jobs.js";
import { chosen, empty, here, route } from "./parts.js";
import { call, isLoggedIn, logIn, logOut } from "./server.js";
import { compare, sweep, sweeps } from "./sweeps.js";

const PAGES = { queue, job, nodes, timeline, sweeps, sweep, compare, services, usage };
const SECTIONS = { job: "queue", sweep: "sweeps" };
const [REFRESH_MS, LATE_MS, PAGES_KEPT] = [2000, 5000, 20];

const find = (selector) => document.querySelector(selector);
const [main, login] = [find("main"), find("#login")];
// The last answer for each address, to show while the server is away.
const answers = new Map();
let [timer, latest, shownPage, shownPart] = [0, 0, "", ""];

function complain(text) {
  Object.assign(find("#problem"), { textContent: text ?? "", hidden: !text });
}

function current() {
  const { page, query } = route();
  const name = Object.hasOwn(PAGES, page) ? page : "queue";
  return { name, query, path: `${name}?${new URLSearchParams(query)}` };
}

function show(content) {
  const { name, query } = current();
  const [page, part] = [`${name} ${query.id}`, `${query.page} ${query.task}`];
  if (page !== shownPage) main.replaceChildren();
  // Only a log's end is sent, so it would slide under a reader who has scrolled up.
  const log = find(".log");
  const isReading = log && part === shownPart && log.scrollHeight - log.scrollTop - log.clientHeight > 30;
  log?.toggleAttribute("data-frozen", isReading);
  patch(main, h("div", null, content));
  if (!isReading) find(".log")?.scrollTo(0, 1e9);
  if (page !== shownPage || !shownPart.startsWith(`${query.page} `)) scrollTo(0, 0);
  [shownPage, shownPart] = [page, part];
}

function showAnswer({ status, data }) {
  show(status === 200 ? PAGES[current().name](data) : empty(data.error));
}

function showLogin() {
  latest++;
  clearTimeout(timer);
  answers.clear();
  chosen.clear();
  main.replaceChildren();
  find("#user").textContent = "";
  [login.hidden, find("#logout").hidden] = [false, true];
}

function showOutage(cause) {
  const { name, query, path } = current();
  const earlier = answers.get(path);
  const age = earlier ? ` This is from ${new Date(earlier.at).toLocaleTimeString()}.` : "";
  complain(`Not up to date: ${cause}.${age} Trying again.`);
  if (earlier) showAnswer(earlier);
  else if (shownPage !== `${name} ${query.id}` || !main.contains(document.activeElement.closest("input"))) {
    show(empty("This page could not be loaded."));
  }
}

async function refresh() {
  clearTimeout(timer);
  const mine = ++latest;
  const { name, query, path } = current();
  document.title = `${query.id ?? name} · mlsched`;
  for (const tab of document.querySelectorAll("nav a")) {
    tab.setAttribute("aria-current", tab.hash === `#/${SECTIONS[name] ?? name}`);
  }
  const isAway = find("#problem").textContent.startsWith("Not up to date");
  const late = setTimeout(() => mine === latest && showOutage("the dashboard's server does not answer"), isAway ? 300 : LATE_MS);
  const { status, data } = await call(path);
  clearTimeout(late);
  // The address changes a moment before its event comes.
  if (mine !== latest || path !== current().path) return;
  if (status === 401) {
    complain();
    if (!isLoggedIn()) return showLogin();
    logOut();
    return refresh();
  }
  timer = setTimeout(() => document.hidden || refresh(), REFRESH_MS);
  if (status >= 500) return showOutage(data.error);
  [login.hidden, find("#logout").hidden] = [true, !isLoggedIn()];
  complain(data.about?.problem);
  if (data.about) find("#user").textContent = data.about.user;
  answers.delete(path);
  answers.set(path, { status, data, at: Date.now() });
  if (answers.size > PAGES_KEPT) answers.delete(answers.keys().next().value);
  showAnswer({ status, data });
}

main.addEventListener("click", async ({ target }) => {
  const id = target.dataset.cancel;
  if (id && confirm(`Cancel ${id}?`)) {
    const { data } = await call("cancel", { id });
    if (data.error) alert(`${id} may not be cancelled: ${data.error}`);
    refresh();
  }
});

main.addEventListener("input", ({ target }) => {
  if (target.type !== "checkbox") return location.replace(here({ [target.name]: target.value }));
  chosen[target.checked ? "add" : "delete"](target.value);
  const answer = answers.get(current().path);
  if (answer) showAnswer(answer);
});

login.addEventListener("submit", async (event) => {
  event.preventDefault();
  const error = await logIn(Object.fromEntries(new FormData(login)));
  complain(error);
  if (!error) {
    login.reset();
    refresh();
  }
});

find("#logout").addEventListener("click", async () => {
  showLogin();
  complain();
  if (await logOut()) refresh();
});

// Another tab has logged in or out.
addEventListener("storage", () => (isLoggedIn() ? refresh() : find("#logout").hidden || showLogin()));
addEventListener("hashchange", refresh);
document.addEventListener("visibilitychange", () => document.hidden || refresh());
refresh();
