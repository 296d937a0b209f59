// Curves over steps, drawn by uPlot. A zoom goes into the address, and the server then sends that part in full.

import { h } from "./dom.js";
import { count, here, number, route, tabs } from "./parts.js";

const HEIGHT = 280;
const TONES = ["blue", "amber", "green", "violet", "red"];
const dark = matchMedia("(prefers-color-scheme: dark)");

const tone = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`);
const colour = (place) => (place < TONES.length ? tone(TONES[place]) : `hsl(${(place * 137) % 360} 45% 55%)`);

// uPlot wants one column of steps. In the others, undefined is no report and null is a NaN.
function columns(lines) {
  const rows = new Map();
  lines.forEach(({ points }, place) => {
    let repeat = 0;
    points.forEach(([step, value], index) => {
      repeat = index && points[index - 1][0] === step ? repeat + 1 : 0;
      const key = `${step} ${repeat}`;
      if (!rows.has(key)) rows.set(key, { step, repeat, values: [] });
      rows.get(key).values[place] = value;
    });
  });
  const sorted = [...rows.values()].sort((a, b) => a.step - b.step || a.repeat - b.repeat);
  return [sorted.map(({ step }) => step), ...lines.map((_, place) => sorted.map(({ values }) => values[place]))];
}

// With as many digits as it takes to tell them apart, and to place each where it is.
function labels(ticks) {
  const shown = ticks.filter((tick) => tick != null);
  const isExact = (digits) => shown.every((tick) => +tick.toPrecision(digits) === +tick.toPrecision(13));
  let digits = 1;
  while (!isExact(digits)) digits++;
  return ticks.map((tick) => {
    if (tick == null) return "";
    const value = +tick.toPrecision(digits);
    if (value && (Math.abs(value) < 1e-4 || Math.abs(value) >= 1e9)) return value.toExponential();
    return Number.isInteger(value) ? count(value) : String(value);
  });
}

function nearest(plot, place, index) {
  const [steps, values] = [plot.data[0], plot.data[place]];
  let [before, after] = [index, index];
  while (before >= 0 && values[before] === undefined) before--;
  while (after < values.length && values[after] === undefined) after++;
  if (before < 0) return after < values.length ? after : null;
  return after < values.length && steps[after] - steps[index] < steps[index] - steps[before] ? after : before;
}

function markNaNs(plot) {
  const { ctx, bbox, data } = plot;
  ctx.save();
  Object.assign(ctx, { fillStyle: tone("red"), textAlign: "center", textBaseline: "top", font: `${14 * devicePixelRatio}px sans-serif` });
  data[0].forEach((step, index) => {
    if (plot.series.some(({ show }, place) => place && show && data[place][index] === null)) {
      ctx.fillText("×", plot.valToPos(step, "x", true), bbox.top);
    }
  });
  ctx.restore();
}

function zoom(plot) {
  const { left, width } = plot.select;
  if (width < 3) return;
  const [from, to] = [left, left + width].map((position) => +plot.posToVal(position, "x").toPrecision(10));
  plot.setSelect({ width: 0, height: 0 }, false);
  location.assign(here({ from, to, page: route().query.page }));
}

const wholeChart = () => here({ from: "", to: "", page: route().query.page });

class Chart extends HTMLElement {
  #plot;
  #shape;
  #drawn;
  #resizing = new ResizeObserver(() => this.#plot?.setSize({ width: this.clientWidth, height: HEIGHT }));
  #redraw = () => this.#draw();

  connectedCallback() {
    this.#resizing.observe(this);
    dark.addEventListener("change", this.#redraw);
    this.#draw();
  }

  disconnectedCallback() {
    this.#resizing.disconnect();
    dark.removeEventListener("change", this.#redraw);
    this.#plot?.destroy();
    this.#plot = this.#shape = undefined;
  }

  // `patch` calls this in place of changing the children.
  takeOver(other) {
    this.content = other.content;
    this.#draw();
  }

  #draw() {
    const { lines, isLog } = this.content;
    const shape = JSON.stringify([lines.map(({ name }) => name), isLog, dark.matches]);
    const drawn = JSON.stringify(lines);
    if (shape !== this.#shape) {
      this.#plot?.destroy();
      this.#plot = new uPlot(this.#options(), columns(lines), this);
    } else if (drawn !== this.#drawn) {
      this.#plot.setData(columns(lines));
    }
    [this.#shape, this.#drawn] = [shape, drawn];
  }

  #options() {
    const { lines, isLog } = this.content;
    const line = { stroke: tone("line"), width: 1 };
    const axis = (name, more) => ({
      stroke: tone("quiet"),
      grid: line,
      ticks: line,
      values: (_, ticks) => {
        const texts = labels(ticks);
        this.dataset[name] = texts.filter(Boolean).join(" ");
        return texts;
      },
      ...more,
    });
    const series = ({ name, isForecast }, place) => ({
      label: name,
      stroke: isForecast ? tone("violet") : colour(place),
      width: place < TONES.length ? 2 : 1,
      dash: isForecast === "trend" ? [4, 5] : undefined,
      points: { show: (plot) => plot.data[place + 1].filter((value) => value != null).length < Math.max(3, 120 / plot.series.length) },
      value: (plot, value, _, index) => {
        if (isForecast) return this.content.lines[place]?.text ?? "";
        return index == null || value === undefined ? "" : `${value ?? "NaN"} at step ${plot.data[0][index]}`;
      },
    });
    const around = (_, low, high) => (low === high ? [low - 1, high + 1] : [low, high]);
    const padded = (_, low, high) => {
      if (low == null) return isLog ? [1, 10] : [0, 1];
      if (isLog) return [low / 1.2, high * 1.2];
      const margin = (high - low) / 16 || Math.abs(low) / 10 || 1;
      return [low >= 0 ? Math.max(0, low - margin) : low - margin, high + margin];
    };
    return {
      width: this.clientWidth,
      height: HEIGHT,
      scales: { x: { time: false, range: around }, y: { distr: isLog ? 3 : 1, range: padded } },
      axes: [
        axis("steps", { space: 70, size: 30 }),
        axis("values", { size: (_, texts) => 24 + 7 * Math.max(3, ...(texts ?? []).map(({ length }) => length)) }),
      ],
      series: [{ label: "step" }, ...lines.map(series)],
      cursor: {
        y: false,
        drag: { setScale: false },
        dataIdx: nearest,
        bind: { dblclick: () => () => location.assign(wholeChart()) },
      },
      hooks: { draw: [markNaNs], setSelect: [zoom] },
    };
  }
}
customElements.define("curve-chart", Chart);

function ahead(forecast, [step, value]) {
  const { low, best, high } = forecast;
  if (value == null || forecast.step <= step) return [];
  return [
    { name: "forecast of the best", isForecast: "trend", text: number(best), points: [[step, value], [forecast.step, best]] },
    { name: "its likely range", isForecast: "range", text: `${number(low)} to ${number(high)}`, points: [[forecast.step, low], [forecast.step, high]] },
  ];
}

function summary({ name, points }) {
  const finite = points.map(([, value]) => value).filter((value) => value != null);
  const range = finite.length ? `from ${number(Math.min(...finite))} to ${number(Math.max(...finite))}` : "NaN";
  return `${name}: ${range}, over steps ${number(points[0][0])} to ${number(points.at(-1)[0])}`;
}

// Each of the series is {name, points}, and a point is [step, value].
export function chart(series, forecast) {
  const { from, scale, page } = route().query;
  const own = series.filter(({ points }) => points.length);
  const lines = [...own, ...(forecast && own.length && !from ? ahead(forecast, own.at(-1).points.at(-1)) : [])];
  const values = lines.flatMap(({ points }) => points.map(([, value]) => value)).filter((value) => value != null);
  const [least, largest] = values.reduce(([a, b], value) => [Math.min(a, value), Math.max(b, value)], [Infinity, 0]);
  const usual = least > 0 && largest / least > 100 ? "log" : "linear";
  const element = h("curve-chart", { role: "figure", "aria-label": own.map(summary).join("; ") });
  element.content = { lines, isLog: least > 0 && (scale ?? usual) === "log" };
  return [
    h(
      "div.controls",
      null,
      least > 0 ? tabs("scale", [["linear", "linear"], ["log", "log"]], usual, { page }) : h("span"),
      from ? h("a", { href: wholeChart() }, "Show all steps") : h("span.quiet", null, "Drag to zoom"),
    ),
    own.length > 0 && element,
  ];
}

// A chart of one value of several jobs, with a choice of the value.
export function together({ series, value_names, drawn }) {
  const { page } = route().query;
  return [value_names.length > 1 && tabs("value", value_names.map((name) => [name, name]), drawn, { page }), chart(series)];
}
