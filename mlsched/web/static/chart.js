// Curves over steps, with an optional forecast.

import { h } from "./dom.js";
import { number } from "./parts.js";

const [HEIGHT, LEFT, RIGHT, TOP, BOTTOM] = [260, 56, 14, 10, 26];

function ticks(low, high, most) {
  const unit = 10 ** Math.floor(Math.log10((high - low) / most));
  const step = unit * [1, 2, 5, 10].find((factor) => (high - low) / (unit * factor) <= most);
  const first = Math.ceil(low / step);
  return Array.from({ length: most + 1 }, (_, n) => (first + n) * step).filter((tick) => tick <= high);
}

function axis(values, from, to, most, mayBeLog) {
  const [least, largest] = values.reduce(
    ([a, b], value) => [Math.min(a, value), Math.max(b, value)],
    [Infinity, -Infinity],
  );
  const isLog = mayBeLog && least > 0 && largest / least > 30;
  const forth = isLog ? Math.log10 : (value) => value;
  const margin = largest > least ? 0 : Math.abs(least) / 10 || 1;
  const [low, high] = [forth(least) - margin, forth(largest) + margin];
  const marks = ticks(low, high, isLog ? Math.min(most, Math.floor(high - low) + 1) : most);
  return {
    isLog,
    ticks: isLog ? marks.map((power) => 10 ** power) : marks,
    at: (value) => +(from + ((forth(value) - low) / (high - low)) * (to - from)).toFixed(1),
  };
}

// Each of the series is {name, points, kind}, where kind is a class that gives its colour.
export function chart(series, width, forecast) {
  const drawn = series.filter(({ points }) => points.length);
  const all = drawn.flatMap(({ points }) => points);
  const spread = forecast ? [forecast.low, forecast.best, forecast.high] : [];
  const floor = all.every(([, value]) => value > 0) ? 0 : -Infinity;
  const ahead = spread.filter((value) => value > floor).map((value) => [forecast.step, value]);
  const [steps, values] = [0, 1].map((place) => [...all, ...ahead].map((point) => point[place]));
  const x = axis(steps, LEFT, width - RIGHT, Math.max(2, Math.floor(width / 110)), false);
  const y = axis(values, HEIGHT - BOTTOM, TOP, 5, true);
  const line = (points) => `M${points.map(([a, b]) => `${x.at(a)},${y.at(b)}`).join("L")}l0,0`;
  const hasForecast = forecast && forecast.best > floor;
  const end = hasForecast && [forecast.step, forecast.best];
  const labelled = drawn.filter(({ kind }) => kind !== "faint");
  return [
    h(
      "svg.chart",
      { viewBox: `0 0 ${width} ${HEIGHT}`, role: "img", "aria-label": "Values over steps" },
      y.ticks.map((tick) => [
        h("line.grid", { x1: LEFT, x2: width - RIGHT, y1: y.at(tick), y2: y.at(tick) }),
        h("text", { x: LEFT - 6, y: y.at(tick) + 4, "text-anchor": "end" }, number(+tick.toPrecision(3))),
      ]),
      x.ticks.map((tick) => h("text", { x: x.at(tick), y: HEIGHT - 6, "text-anchor": "middle" }, number(tick))),
      drawn.toReversed().map(({ name, points, kind }) =>
        h(`path.${kind}`, { d: line(points) }, h("title", null, name)),
      ),
      hasForecast && [
        h("path.forecast", { d: line([drawn.at(-1).points.at(-1), end]) }),
        h("path.doubt", { d: line(ahead) }),
        h("circle.forecast", { cx: x.at(end[0]), cy: y.at(end[1]), r: 3 }),
      ],
    ),
    h(
      "p.legend",
      null,
      labelled.map(({ name, kind }) => h(`span.${kind}`, null, name)),
      hasForecast && h("span.forecast", null, "forecast of the best"),
      h("span.quiet", null, y.isLog ? "by step, on a log scale" : "by step"),
    ),
  ];
}
