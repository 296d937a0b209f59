// The pages about several jobs: arrays and sweeps, and a comparison.

import { together } from "./chart.js";
import { h } from "./dom.js";
import {
  badge, cancelButton, card, clock, compareLink, count, duration, empty, facts, jobBadge, latest, latestStep,
  link, number, pager, route, shellWords, table, tick,
} from "./parts.js";

const OUTCOMES = ["complete", "stopped early", "halved", "diverged", "failed", "cancelled", "running", "suspended", "queued"];

const tally = (counts) => OUTCOMES.filter((each) => counts[each]).map((each) => `${count(counts[each])} ${each}`).join(", ");

const progress = (counts) =>
  h("span.stack", null, OUTCOMES.map((each) => h("span", { "data-state": each, style: { "flex-grow": counts[each] ?? 0 } })));

export function sweeps(data) {
  const columns = [
    ["Sweep", (each) => link("sweep", each.id), "head"],
    ["Name", (each) => each.name, "head text"],
    ["State", (each) => badge(each.state), "head"],
    ["Over", (each) => each.names.join(", "), "text"],
    ["Jobs", (each) => [progress(each.counts), tally(each.counts)]],
    ["Best", (each) => each.best != null && `${each.metric} ${number(each.best)}`, "short"],
    ["Submitted", (each) => clock(each.submitted_at)],
  ];
  const example = "mlsched submit --sweep lr=0.1,0.01 -- python train.py --lr {lr}";
  return [data.total ? table(columns, data.sweeps) : empty("No sweeps or arrays. Start one with ", example), pager(data)];
}

export function sweep(data) {
  const columns = [
    ["", tick, "head"],
    ["", (row, place) => row.best != null && `${data.first_rank + place}.`, "head"],
    ["Job", (row) => link("job", row.id), "head"],
    ["State", (row) => jobBadge(row, row.outcome), "head"],
    ...data.names.map((name) => [name, (row) => row.parameters[name], "short"]),
    ["Best", (row) => number(row.best), "number"],
    ["Last", latest, "number"],
    ["Step", latestStep, "number"],
    ["Core time", (row) => row.core_hours && duration(3600 * row.core_hours), "number"],
  ];
  const about = facts({
    Command: h("code", null, shellWords(data.command).slice(0, 2000)),
    Jobs: [progress(data.counts), tally(data.counts)],
    Best: data.best != null && `${number(data.best)} (${data.mode === "min" ? "lower" : "higher"} is better)`,
    "Core-hours": number(data.core_hours),
    "GPU-hours": data.gpu_hours > 0 && number(data.gpu_hours),
    Submitted: clock(data.submitted_at),
  });
  const nothing = data.series ? `No job has reported ${data.metric}.` : "Only its owner and admins see its curves.";
  return [
    h("div.title", null, h("h1", null, data.id, h("span.quiet", null, data.name)), jobBadge(data), cancelButton(data)),
    h(
      "div.halves",
      null,
      card(data.drawn ?? data.metric, data.value_names?.length ? together(data) : empty(nothing)),
      card("About", about),
    ),
    compareLink(),
    table(columns, data.rows),
    pager(data),
  ];
}

export function compare(data) {
  const columns = [
    ["Job", (job) => link("job", job.id), "head"],
    ["Name", (job) => job.name, "head text"],
    ["State", (job) => jobBadge(job), "head"],
    ["Best", (job) => job.best != null && `${job.metric} ${number(job.best)}`, "number"],
    ["Last", latest, "number"],
    ["Step", latestStep, "number"],
  ];
  const given = { type: "search", name: "ids", value: route().query.ids ?? "", placeholder: "Ids of jobs or sweeps", "aria-label": "Jobs" };
  const nothing = data.jobs.length ? "None of them has a curve to show." : "Type ids above, or tick jobs in the queue.";
  return [
    h("div.controls", null, h("input.wide", given)),
    h("p.cause", { hidden: !data.problems.length }, data.problems.join("; ")),
    card(data.jobs.length ? data.drawn : "Compare", data.value_names.length ? together(data) : empty(nothing)),
    data.jobs.length > 0 && table(columns, data.jobs),
  ];
}
