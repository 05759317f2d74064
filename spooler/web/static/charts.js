// Draws each element that has `data-chart`, with Plotly. That script is large, so it is fetched ahead, and run with
// the first chart.

const SCRIPT = document.documentElement.dataset.plotly;
const FETCH_AHEAD_AFTER = 1000;
const COLOURS = 10;
const DAY = 86_400_000;
const drawn = new Map(); // by element: Plotly's own element inside it, and the data that it shows
const resizes = new ResizeObserver((entries) => entries.forEach(({ target }) => draw(target)));
let plotly = null;
let highlighted = null;

/** Gets the script into the browser's cache, once the view has had time to open. If that fails, a chart tries again. */
export function fetchPlotlyAhead() {
  const intoCache = () => fetch(SCRIPT, { priority: "low" }).then((response) => response.blob());
  setTimeout(() => plotly || document.hidden || intoCache().catch(() => {}), FETCH_AHEAD_AFTER);
}

function loadPlotly() {
  return (plotly ??= new Promise((resolve, reject) => {
    const script = Object.assign(document.createElement("script"), { src: SCRIPT });
    script.onload = resolve;
    script.onerror = () => {
      plotly = null;
      reject(new TypeError("Plotly was not loaded"));
    };
    requestAnimationFrame(() => setTimeout(() => document.head.append(script))); // after the rest has been painted
  }));
}

/** Plotly reads tags and entities in a name. */
const asText = (name) => name.replaceAll("&", "&amp;").replaceAll("<", "&lt;").replaceAll(">", "&gt;");

function colour(variable) {
  const probe = document.body.appendChild(document.createElement("i"));
  probe.style.color = `var(--${variable})`;
  const { color } = getComputedStyle(probe);
  probe.remove();
  return color;
}

export async function drawCharts(within) {
  for (const [element, { plot }] of drawn) {
    if (element.isConnected) continue;
    Plotly.purge(plot);
    resizes.unobserve(element);
    drawn.delete(element);
  }
  if (!within.querySelector("[data-chart]")) return;
  await loadPlotly();
  for (const element of within.querySelectorAll("[data-chart]")) {
    if (!drawn.has(element)) {
      drawn.set(element, { plot: element.appendChild(document.createElement("div")) });
      resizes.observe(element);
    }
    await draw(element);
  }
}

/** Dims all curves but the one with this number, or with null none. */
export function highlight(curve) {
  if (curve === highlighted) return;
  highlighted = curve;
  for (const element of drawn.keys()) draw(element);
}

async function draw(element) {
  const chart = drawn.get(element);
  const shown = [element.dataset.chart, element.clientWidth, colour("text"), highlighted].join();
  const isInUse = chart?.plot._dragging; // drawing would end the drag, and the next refresh makes up for this one
  if (!chart || !element.isConnected || chart.shown === shown || isInUse) return;
  chart.shown = shown;
  const data = JSON.parse(element.dataset.chart);
  const palette = Array.from({ length: COLOURS }, (_, number) => colour(`c${number}`));
  const traces = data.series.map((series) => (data.kind === "days" ? bars : line)(series, palette[series.colour % COLOURS], data));
  const config = { displayModeBar: false, showTips: false, typesetMath: false, doubleClick: "autosize" };
  await Plotly.react(chart.plot, traces, layoutOf(data, element), config);
}

function line({ name, x, y, colour: number }, color, { series }) {
  return {
    type: "scatter",
    name: asText(name),
    x,
    y,
    mode: x.length < (series.length > 1 ? 2 : 20) ? "lines+markers" : "lines",
    line: { color, width: 1.8, dash: number < COLOURS ? "solid" : "dot" },
    marker: { size: 5 },
    opacity: highlighted === null || highlighted === number ? 1 : 0.15,
    hovertemplate: "%{fullData.name}<br><b>%{y:.4~g}</b> at step %{x}<extra></extra>",
  };
}

function bars({ name, x, y }, color) {
  const hovertemplate = "%{fullData.name}<br><b>%{y:,.2f}</b> hours on %{x|%a %b %-d}<extra></extra>";
  return { type: "bar", name: asText(name), x, y, width: 0.8 * DAY, marker: { color }, hovertemplate };
}

function layoutOf(data, element) {
  const [grid, muted] = [colour("line"), colour("muted")];
  const axis = { gridcolor: grid, linecolor: grid, zeroline: false, automargin: true, exponentformat: "SI" };
  const font = { family: getComputedStyle(element).fontFamily, size: 11, color: muted };
  const layout = {
    width: element.clientWidth,
    height: element.clientHeight,
    margin: { l: 40, r: 10, t: 6, b: 26 },
    paper_bgcolor: "transparent",
    plot_bgcolor: "transparent",
    font,
    showlegend: false,
    hovermode: "closest",
    hoverlabel: { bgcolor: colour("panel"), bordercolor: grid, font: { ...font, size: 12, color: colour("text") } },
    dragmode: matchMedia("(pointer: coarse)").matches ? false : "zoom", // a finger scrolls the page
    uirevision: JSON.stringify([data.log, data.days, data.whole]), // a zoom lasts for as long as this stays the same
    xaxis: { ...axis, showgrid: false, showline: true },
    yaxis: { ...axis, type: data.log ? "log" : "linear", exponentformat: "e", nticks: 6 },
  };
  if (data.range) layout.yaxis.autorangeoptions = { minallowed: data.range[0], maxallowed: data.range[1] };
  if (data.kind === "days") {
    const [first, last] = data.days.map(Date.parse);
    const range = [first - DAY / 2, last + DAY / 2].map((time) => new Date(time).toISOString().slice(0, 19));
    const ticks = last - first < 6 * DAY ? { dtick: DAY } : { nticks: 7 };
    Object.assign(layout, { barmode: "stack", dragmode: false });
    Object.assign(layout.xaxis, { type: "date", range, tickformat: "%b %-d", ...ticks });
  }
  return layout;
}
