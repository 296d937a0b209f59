// The pages about jobs: the queue, one job, and services.

import { chart } from "./chart.js";
import { h } from "./dom.js";
import {
  address, badge, cancelButton, card, clock, count, duration, empty, facts, jobBadge, link, meter,
  number, pager, route, shellWords, size, table, tabs,
} from "./parts.js";

const STATES = ["running", "suspended", "queued", "succeeded", "failed", "cancelled"];
const LOG_TABS = 16;

export function queue(data) {
  const { find } = route().query;
  const all = Object.values(data.counts).reduce((sum, amount) => sum + amount, 0);
  const choices = STATES.map((state) => [state, `${state} ${count(data.counts[state] ?? 0)}`]);
  const columns = [
    ["Job", (job) => link("job", job.id), "head"],
    ["Name", (job) => job.name, "head text"],
    ["State", jobBadge, "head"],
    ["Asked for", (job) => job.asked, "short"],
    ["Priority", (job) => job.state === "queued" && job.priority.toFixed(2), "number"],
    ["Ran", (job) => job.started_at && duration(job.run_seconds), "number"],
    ["Step", (job) => number(job.step), "number"],
    ["Metric", (job) => latest(job), "number"],
    ["Node", (job) => job.nodes.slice(0, 3).join(", ") + (job.nodes.length > 3 ? ", …" : ""), "short"],
    ["Note", (job) => job.note, "text"],
    ["", cancelButton],
  ];
  return [
    h(
      "div.controls",
      null,
      tabs("state", [["", `all ${count(all)}`], ...choices]),
      h("input", { type: "search", name: "find", value: find ?? "", placeholder: "Find an id, user or name", "aria-label": "Find" }),
    ),
    data.total
      ? table(columns, data.jobs)
      : empty(all || find ? "No job matches." : "No jobs yet. Queue one with ", !all && !find && "mlsched submit -- python train.py"),
    pager(data),
  ];
}

export function job(data, width) {
  if (data.is_array) return location.replace(address("sweep", { id: data.array })) ?? [];
  const { why } = data;
  const cause = why.waiting ?? data.message ?? data.note;
  const start = why.expected_start && `; expected to start ${clock(why.expected_start)}`;
  return [
    h("div.title", null, h("h1", null, data.id, h("span.quiet", null, data.name)), jobBadge(data), cancelButton(data)),
    h("p.cause", { hidden: !cause }, cause, start),
    h("div.halves", null, curve(data, width), card("About", about(data))),
    h("div.halves", null, log(data), h("div", null, priority(data), attempts(data))),
  ];
}

// A value that has a name and no number was not finite.
function latest({ value, value_name }) {
  return value == null && value_name ? "NaN" : number(value);
}

function curve({ series, why, metric, value, value_name, value_step, best, forecast_text, saved_seconds }, width) {
  const { forecast } = why;
  const lines = (series ?? []).map((each, place) => ({ ...each, kind: place ? "second" : "first" }));
  const nothing = series ? `It has not reported ${metric}.` : "Only its owner and admins see its curve.";
  return card(
    metric,
    lines.some(({ points }) => points.length) ? chart(lines, width, forecast) : empty(nothing),
    facts({
      Latest: value_name && `${latest({ value, value_name })} at step ${number(value_step)}`,
      Best: number(best),
      Forecast: forecast_text?.map((line) => h("div", null, line)),
      Saved: saved_seconds && `about ${duration(saved_seconds)}, by its stop rule`,
    }),
  );
}

function about(data) {
  const place = ({ node, cpus, gpus, usage }) =>
    h(
      "div",
      null,
      `${node}, cores ${cpus.join(" ")}${gpus.length ? `, GPUs ${gpus.join(" ")}` : ""}`,
      usage && h("span.quiet", null, ` (${duration(usage.cpu_seconds)} of CPU, ${size(usage.mem_mib)})`),
    );
  return facts({
    Command: h("code", null, shellWords(data.command).slice(0, 2000)),
    Folder: h("code", null, data.tasks[0]?.workdir ?? data.cwd),
    Sweep: data.array && [
      link("sweep", data.array.id),
      Object.entries(data.array.parameters).map((pair) => ` ${pair.join("=")}`),
    ],
    "Asked for": data.asked,
    Urgency: data.urgency,
    Deadline: clock(data.deadline_at),
    Address: data.service?.url,
    Submitted: clock(data.submitted_at),
    Started: clock(data.started_at),
    Finished: clock(data.finished_at),
    Ran: data.started_at && duration(data.run_seconds),
    "Exit code": data.exit_code,
    Where: data.tasks.length > 0 && data.tasks.slice(0, LOG_TABS).map(place),
  });
}

function priority({ why, sources, user }) {
  const terms = Object.entries(why.terms);
  const largest = Math.max(...terms.map(([, value]) => Math.abs(value)));
  const lead = why.lead_seconds;
  const term = ([name, value]) => [
    h("span", null, name),
    meter(Math.abs(value) / largest),
    h("span.number", null, value.toFixed(3)),
    h("span.quiet", null, sources[name]),
  ];
  return card(
    `Priority ${why.priority.toFixed(3)}, under ${why.policy}`,
    terms.length ? h("div.terms", null, terms.map(term)) : empty("It has not been ranked."),
    Math.abs(lead) >= 1 &&
      h("p.quiet", null, `${user} has had ${duration(Math.abs(lead))} of the cluster ${lead > 0 ? "more" : "less"} than an equal share.`),
  );
}

function attempts({ history }) {
  const shown = history.slice(-10);
  const columns = [
    ["Attempt", (_, place) => String(history.length - shown.length + place + 1)],
    ["Started", (each) => clock(each.started_at)],
    ["Ran", (each) => each.started_at && each.finished_at && duration(each.finished_at - each.started_at)],
    ["End", (each) => each.reason],
  ];
  return history.length > 1 && card("Attempts", table(columns, shown));
}

function log({ log, tasks, id }) {
  const ranks = tasks.slice(0, LOG_TABS).map((_, rank) => [rank, `rank ${rank}`]);
  return card(
    "Log",
    h("div", null, ranks.length > 1 && tabs("task", [["", "main"], ...ranks])),
    log ? h("pre.log", { tabindex: 0 }, log) : empty(log === null ? "Only its owner and admins see its log." : "No output yet."),
    log && h("p.quiet", null, "The last 64K. For all of it: ", h("code", null, `mlsched logs ${id}`)),
  );
}

export function services(data) {
  const ofModel = (text) => (job) => !job.models.length && text(job.service);
  const columns = [
    ["Job", (job) => link("job", job.id), "head"],
    ["Name", (job) => job.name, "head text"],
    ["State", (job) => badge(job.state), "head"],
    ["Address", (job) => job.note, "text"],
    ["Planned models", (job) => job.models.join(", "), "text"],
    ["Target p95", ofModel((each) => each.slo_seconds && `${number(each.slo_seconds * 1000)} ms`), "number"],
    ["Engines", ofModel((each) => `${each.engines} (${each.least} to ${each.most})`), "number"],
    ["Batch", ofModel((each) => number(each.batch_size)), "number"],
    ["", cancelButton],
  ];
  return [
    data.total ? table(columns, data.services) : empty("No services. Start one with ", "mlsched serve model.pt2 --slo 25ms"),
    pager(data),
  ];
}
