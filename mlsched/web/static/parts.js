// What the pages have in common: addresses, quantities, tables and controls.

import { h } from "./dom.js";

export function route() {
  const [, page, query] = location.hash.match(/^#\/(\w+)\??(.*)/) ?? [, "queue", ""];
  return { page, query: Object.fromEntries(new URLSearchParams(query)) };
}

export function address(page, query) {
  const given = Object.entries(query).filter(([, value]) => value !== "" && value != null);
  return `#/${page}${given.length ? "?" : ""}${new URLSearchParams(given)}`;
}

export const here = (changes) => address(route().page, { ...route().query, page: "", ...changes });

export const count = (amount) => amount.toLocaleString("en");

export function number(value) {
  if (value == null) return "";
  const size = Math.abs(value);
  if (Number.isInteger(value) && size < 1e12) return count(value);
  return size < 1e-3 || size >= 1e6 ? (+value.toPrecision(3)).toExponential() : String(+value.toPrecision(5));
}

export function duration(seconds) {
  const whole = Math.round(Math.max(0, seconds));
  const units = [[86400, "d"], [3600, "h"], [60, "m"], [1, "s"]];
  const place = units.findIndex(([size]) => whole >= size);
  if (place < 0 || whole < 60) return `${seconds < 10 ? +seconds.toFixed(1) : whole}s`;
  const [[large, name], [small, smallName]] = units.slice(place);
  const rest = Math.floor((whole % large) / small);
  return `${Math.floor(whole / large)}${name}${rest ? ` ${rest}${smallName}` : ""}`;
}

export const size = (mib) => (mib < 1024 ? `${Math.round(mib)}M` : `${+(mib / 1024).toFixed(1)}G`);

export function clock(moment) {
  const style = { dateStyle: "medium", timeStyle: "medium" };
  return moment == null ? "" : new Date(moment * 1000).toLocaleString([], style);
}

export const link = (page, id) => h("a.id", { href: address(page, { id }) }, id);

export const badge = (state, label) => h("span.badge", { "data-state": state }, label ?? state);

export function jobBadge(job, usual = job.state) {
  if (job.cancelling) return badge("stopping", "cancelling");
  if (job.idle_seconds && job.state === "running") return badge("idle");
  return job.held ? badge(job.state, "held") : badge(usual);
}

// A value that has a name and no number was not finite.
export const latest = ({ value, value_name }) => value_name && `${value_name} ${value == null ? "NaN" : number(value)}`;

export const latestStep = (job) => number(job.value_name ? job.value_step : job.step);

// The jobs that are ticked for a comparison.
export const chosen = new Set();

export const tick = ({ id }) =>
  h("input", { type: "checkbox", value: id, checked: chosen.has(id), "aria-label": `Compare ${id}` });

export const compareLink = () =>
  h("p", null, chosen.size > 0 && h("a", { href: address("compare", { ids: [...chosen].join(" ") }) }, `Compare the ${chosen.size} ticked`));

export const cancelButton = (job) =>
  job.may_cancel && h("button", { "data-cancel": job.id, "data-key": job.id, "aria-label": `Cancel ${job.id}` }, "Cancel");

export const empty = (text, command) =>
  h("p.empty", null, text, command && h("code", null, command));

export const card = (title, ...content) => h("section.card", null, h("h2", null, title), content);

export const meter = (share) =>
  h("span.meter", { style: { "--share": Math.max(0, Math.min(1, share || 0)) } });

export const shellWords = (words) =>
  words.map((w) => (/^[\w@%+=:,./{}-]+$/.test(w) ? w : `'${w.replaceAll("'", `'"'"'`)}'`)).join(" ");

export function facts(entries) {
  const known = Object.entries(entries).filter(([, value]) => value || value === 0);
  return h("dl", null, known.map(([name, value]) => [h("dt", null, name), h("dd", null, value)]));
}

// A column is [heading, cell of a row, classes]. On a narrow screen each row becomes a block.
export function table(columns, rows) {
  const cells = (row, place) =>
    columns.map(([heading, cell, kind]) =>
      h("td", { class: kind, "data-label": heading }, cell(row, place) || null),
    );
  return h(
    "div.table",
    null,
    h(
      "table",
      null,
      h("thead", null, h("tr", null, columns.map(([heading, , kind]) => h("th", { class: kind }, heading)))),
      h("tbody", null, rows.map((row, place) => h("tr", { "data-key": row.id ?? row.user }, cells(row, place)))),
    ),
  );
}

export function pager({ page, pages, total }) {
  const step = (text, to) =>
    to === page || to < 1 || to > pages
      ? h("span.quiet", null, text)
      : h("a", { href: here({ page: to }) }, text);
  return (
    pages > 1 &&
    h(
      "p.pager",
      null,
      step("First", 1),
      step("Previous", page - 1),
      h("span", null, `${page} of ${count(pages)} (${count(total)} in all)`),
      step("Next", page + 1),
      step("Last", pages),
    )
  );
}

// Links that set one name of the address. A choice is [value, label].
export function tabs(name, choices, usual = "", kept = {}) {
  const active = route().query[name] ?? usual;
  const tab = ([value, label]) =>
    h("a", { href: here({ ...kept, [name]: value }), "aria-current": String(value) === String(active) }, label);
  return h("div.tabs", null, choices.map(tab));
}
