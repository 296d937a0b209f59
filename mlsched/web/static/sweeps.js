// The pages about arrays and sweeps.

import { chart } from "./chart.js";
import { h } from "./dom.js";
import {
  badge, cancelButton, card, clock, count, duration, empty, facts, link, number, pager, shellWords, table,
} from "./parts.js";

const tally = (counts) =>
  Object.entries(counts).map(([state, amount]) => `${count(amount)} ${state}`).join(", ");

const progress = (counts) =>
  h(
    "span.stack",
    null,
    ["succeeded", "failed", "cancelled", "running", "suspended", "queued"].map((state) =>
      h("span", { "data-state": state, style: { "flex-grow": counts[state] ?? 0 } }),
    ),
  );

export function sweeps(data) {
  const columns = [
    ["Sweep", (each) => link("sweep", each.id), "head"],
    ["Program", (each) => each.name, "head text"],
    ["State", (each) => badge(each.state), "head"],
    ["Over", (each) => each.names.join(", "), "text"],
    ["Jobs", (each) => [progress(each.counts), tally(each.counts)]],
    ["Best", (each) => each.best != null && `${each.metric} ${number(each.best)}`, "short"],
    ["Submitted", (each) => clock(each.submitted_at)],
  ];
  const example = "mlsched submit --sweep lr=0.1,0.01 -- python train.py --lr {lr}";
  return [data.total ? table(columns, data.sweeps) : empty("No sweeps or arrays. Start one with ", example), pager(data)];
}

export function sweep(data, width) {
  const series = (data.series ?? []).map((each, place) => ({ ...each, kind: ["first", "second", "third"][place] ?? "faint" }));
  const columns = [
    ["", (row, place) => row.best != null && `${data.first_rank + place}.`, "head"],
    ["Job", (row) => link("job", row.id), "head"],
    ["State", (row) => badge(row.reason === "halved" ? "halved" : row.state), "head"],
    ...data.names.map((name) => [name, (row) => row.parameters[name], "short"]),
    ["Best", (row) => number(row.best), "number"],
    ["Last", (row) => number(row.value), "number"],
    ["Step", (row) => number(row.step), "number"],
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
  const hasPoints = series.some(({ points }) => points.length);
  return [
    h("div.title", null, h("h1", null, data.id, h("span.quiet", null, data.name)), badge(data.state), cancelButton(data)),
    h(
      "div.halves",
      null,
      card(data.metric, hasPoints ? chart(series, width) : empty(nothing)),
      card("About", about),
    ),
    table(columns, data.rows),
    pager(data),
  ];
}
