// The pages about the cluster: its nodes, what ran on them when, and who has used them.

import { h } from "./dom.js";
import {
  address, badge, clock, count, duration, empty, facts, link, meter, number, pager, size, table, tabs,
} from "./parts.js";

const NO_NODES = ["No node has joined. Start one with ", "mlsched node"];

export function nodes(data) {
  return [data.total ? h("div.cards", null, data.nodes.map(node)) : empty(...NO_NODES), pager(data)];
}

function node(about) {
  const { booked } = about;
  const remarks = [
    about.reason,
    about.overloaded.length && `short of ${about.overloaded.join(", ")}`,
    about.oversubscribed && "oversubscribed",
    ...about.bookings.map((each) => `booked for ${each.user ?? "maintenance"} from ${clock(each.start_at)} to ${clock(each.end_at)}`),
    about.owner && `only for ${about.owner}`,
    ...Object.entries(about.labels).map((pair) => pair.join("=")),
  ];
  return h(
    "section.card",
    null,
    h("div.title", null, h("h2", null, about.name), badge(about.state)),
    h("p.quiet", null, remarks.filter(Boolean).join("; ")),
    facts({
      Cores: [`${booked.cpus} of ${about.cpus} booked, ${Math.round(about.cpu_percent)}% busy`, h("div.cores", null, about.cores.map(core))],
      "Held by": about.holders.length > 0 && about.holders.map(holder),
      Memory: [meter(about.mem_used_mib / about.mem_mib), `${size(about.mem_used_mib)} of ${size(about.mem_mib)} in use`],
      ...Object.fromEntries(about.devices.map((each) => [`GPU ${each.index}`, gpu(each)])),
    }),
  );
}

// Such as "0–3, 8".
function ranges(numbers) {
  const starts = numbers.filter((each) => !numbers.includes(each - 1));
  const ends = numbers.filter((each) => !numbers.includes(each + 1));
  return starts.map((start, place) => (start === ends[place] ? start : `${start}–${ends[place]}`)).join(", ");
}

function holder({ id, name, cores, gpus, idle_seconds }) {
  const held = Object.entries({ core: cores, GPU: gpus }).filter(([, numbers]) => numbers.length);
  return h(
    "div",
    { "data-key": id },
    link("job", id),
    ` ${name}: ${held.map(([noun, numbers]) => `${noun}${numbers.length > 1 ? "s" : ""} ${ranges(numbers)}`).join("; ")} `,
    idle_seconds && badge("idle", `idle for ${duration(idle_seconds)}`),
  );
}

function core({ index, percent, jobs }) {
  const text = `Core ${index}: ${percent ?? 0}% busy, ${jobs.join(", ") || "free"}`;
  const attributes = { title: text, "aria-label": text, style: { "--share": (percent ?? 0) / 100 } };
  return jobs.length
    ? h("a.core", { ...attributes, href: address("job", { id: jobs[0] }) }, index)
    : h("span.core", attributes, index);
}

function gpu({ name, percent, used_mib, mem_mib, jobs, foreign, error }) {
  const use = [percent != null && `${percent}% busy`, mem_mib && `${size(used_mib)} of ${size(mem_mib)}`, name];
  const strangers = foreign.map((each) => `${each.user ?? "someone"} (${each.command ?? "unknown"}), outside the queue`);
  return [
    meter(percent / 100),
    use.filter(Boolean).join(", "),
    h("div.holders", null, jobs.map((id) => link("job", id)), [...strangers, error].map((text) => text && h("span.warning", null, text))),
  ];
}

export function timeline(data) {
  const { now } = data.about;
  const span = now - data.since;
  const percent = (seconds) => `${((100 * seconds) / span).toFixed(2)}%`;
  const bar = ({ id, name, state, start, end, lane }) =>
    h(
      "a.bar",
      {
        href: address("job", { id }),
        "data-state": state,
        title: `${id} ${name}: ${state}, ${duration(end - start)}`,
        style: { left: percent(start - data.since), width: percent(end - start), "--lane": lane },
      },
      (end - start) / span > 0.04 && `${id} ${name}`,
    );
  const row = ({ node, bars }) => [
    h("span", null, node),
    h("div.lanes", { style: { "--lanes": Math.max(0, ...bars.map(({ lane }) => lane)) + 1 } }, bars.map(bar)),
  ];
  const marks = [1, 0.75, 0.5, 0.25].map((share) => h("span", null, `${duration(span * share)} ago`));
  const states = ["running", "succeeded", "failed", "cancelled", "interrupted"];
  return [
    h(
      "div.controls",
      null,
      tabs("minutes", [[10, "10 minutes"], [60, "1 hour"], [360, "6 hours"], [1440, "1 day"], [10080, "1 week"]], 60),
      h("span", null, states.map((state) => [badge(state), " "])),
    ),
    data.total
      ? h("section.card.timeline", null, h("span"), h("div.marks", null, marks), data.rows.map(row))
      : empty(...NO_NODES),
    h("p.quiet", null, data.left_out > 0 && `The ${count(data.left_out)} shortest runs are left out.`),
    pager(data),
  ];
}

export function usage(data) {
  const quota = (user) =>
    Object.entries({ GPUs: user.quota_gpus, cores: user.quota_cpus, jobs: user.quota_jobs })
      .filter(([, most]) => most != null)
      .map(([noun, most]) => `${noun}: ${most}`)
      .join(", ");
  const amount = (field) => (user) => number(+user[field].toFixed(3));
  const share = (field) => (user) => user[field] != null && `${Math.round(100 * user[field])}%`;
  const columns = [
    ["User", ({ user }) => h("a.id", { href: address("queue", { user }) }, user), "head"],
    ["GPU-hours", amount("gpu_hours"), "number"],
    ["Core-hours", amount("core_hours"), "number"],
    ["GPU-hours saved", amount("saved_gpu_hours"), "number"],
    ["Core-hours saved", amount("saved_core_hours"), "number"],
    ["GPU-hours idle", amount("idle_gpu_hours"), "number"],
    ["GPU use", share("gpu_use"), "number"],
    ["GPU memory use", share("gpu_mem_use"), "number"],
    ["Memory use", share("mem_use"), "number"],
    ["Running", amount("running"), "number"],
    ["Queued", amount("queued"), "number"],
    ["GPUs", amount("gpus"), "number"],
    ["Cores", amount("cpus"), "number"],
    ["Lead", ({ lead_seconds: lead }) => (lead < 0 ? "−" : "+") + duration(Math.abs(lead)), "number"],
    ["Quota", quota],
  ];
  return [
    h("div.controls", null, tabs("days", [[1, "today (UTC)"], [7, "7 days"], [30, "30 days"], [0, "ever"]], 30)),
    data.users.length ? table(columns, data.users) : empty("Nobody has run a job yet."),
    h("p.quiet", null, "Lead is what a user had beyond an equal share while others waited, in time of the whole cluster. The lowest goes first."),
    h("p.quiet", null, "Saved hours are what jobs had left to run when a stop rule ended them. Use is a share of what was booked."),
  ];
}
