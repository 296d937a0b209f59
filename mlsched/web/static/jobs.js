// The pages about jobs: the queue, one job, and services.

import { chart } from "./chart.js";
import { h } from "./dom.js";
import {
  address, cancelButton, card, clock, compareLink, count, duration, empty, facts, here, jobBadge,
  latest, latestStep, link, meter, number, pager, route, shellWords, size, table, tabs, tick,
} from "./parts.js";

const STATES = ["running", "suspended", "queued", "succeeded", "failed", "cancelled"];
const LOG_TABS = 16;

export function queue(data) {
  const { find, user } = route().query;
  const all = Object.values(data.counts).reduce((sum, amount) => sum + amount, 0);
  const choices = STATES.map((state) => [state, `${state} ${count(data.counts[state] ?? 0)}`]);
  const columns = [
    ["", tick, "head"],
    ["Job", (job) => link("job", job.id), "head"],
    ["Name", (job) => job.name, "head text"],
    ["State", (job) => jobBadge(job), "head"],
    ["Asked for", (job) => job.asked, "short"],
    ["Priority", (job) => job.state === "queued" && job.priority.toFixed(2), "number"],
    ["Ran", (job) => job.started_at && duration(job.run_seconds), "number"],
    ["Step", latestStep, "number"],
    ["Metric", latest, "number"],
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
    h("p.quiet", null, user && [`Only the jobs of ${user}. `, h("a", { href: here({ user: "" }) }, "Show everyone's")]),
    compareLink(),
    data.total
      ? table(columns, data.jobs)
      : empty(all || find || user ? "No job matches." : "No jobs yet. Queue one with ", !all && !find && !user && "mlsched submit -- python train.py"),
    pager(data),
  ];
}

export function job(data) {
  if (data.is_array) return location.replace(address("sweep", { id: data.array })) ?? [];
  const { why } = data;
  const cause = data.cancelling || data.idle_seconds ? data.note : (why.waiting ?? data.message ?? data.note);
  const start = why.expected_start && `; expected to start ${clock(why.expected_start)}`;
  return [
    h("div.title", null, h("h1", null, data.id, h("span.quiet", null, data.name)), jobBadge(data), cancelButton(data)),
    h("p.cause", { hidden: !cause }, cause, start, data.exception && h("code", null, data.exception)),
    h("div.halves", null, curve(data), card("About", about(data))),
    h("div.halves", null, log(data), h("div", null, priority(data), attempts(data))),
  ];
}

function lastValue({ name, value, step, broken }) {
  const where = broken?.count > 1 ? `${count(broken.count)} times, from step ${number(broken.first)} to ${number(broken.last)}` : `at step ${number(broken?.first)}`;
  return h("div", null, `${name} ${value == null ? "NaN" : +value.toPrecision(7)} at step ${number(step)}`, broken && h("span.warning", null, ` (NaN or infinite ${where})`));
}

function curve(data) {
  const { series, metric, saved_seconds } = data;
  const nothing = series ? `It has not reported ${metric}.` : "Only its owner and admins see its curve.";
  return card(
    metric,
    series?.length ? chart(series, data.why.forecast) : empty(nothing),
    facts({
      Latest: data.latest?.length ? data.latest.map(lastValue) : data.value_name && `${latest(data)} at step ${latestStep(data)}`,
      Best: number(data.best),
      Forecast: data.forecast_text?.map((line) => h("div", null, line)),
      Saved: saved_seconds && `about ${duration(saved_seconds)}, by its stop rule`,
      More: series?.length > 0 && h("a", { href: address("compare", { ids: data.id }) }, "Other values, and other jobs"),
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
    "Not before": clock(data.begin_at),
    "Time limit": data.time_seconds && duration(data.time_seconds),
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
    log && h("p.paused", null, "It stands still while you read. Scroll to its end to follow it."),
    log && h("p.quiet", null, "The last 64K. For all of it: ", h("code", null, `mlsched logs ${id}`)),
  );
}

export function services(data) {
  const ofModel = (text) => (job) => !job.models.length && text(job.service);
  const columns = [
    ["Job", (job) => link("job", job.id), "head"],
    ["Name", (job) => job.name, "head text"],
    ["State", (job) => jobBadge(job), "head"],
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
