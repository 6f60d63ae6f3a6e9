"use strict";
const SYMBOLS = ["circle", "square", "diamond", "triangle-up", "cross", "x"];
const DASHES = ["solid", "dash", "dot", "dashdot"];
const PATTERNS = ["", "/", ".", "x"];
const SERIES = ["#3987e5", "#e0802b", "#2ea583", "#b56ad6", "#d75c77", "#8a939c"];
const VERDICTS = { regression: ["red", "x"], inconclusive: ["yellow", "diamond-open"], pass: ["green", "circle"] };

const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
// Plotly reads a subset of HTML in its labels.
const plain = (text) => String(text).replace(/&/g, "&amp;").replace(/</g, "&lt;").replace(/>/g, "&gt;");
const narrow = () => window.innerWidth < 640;
const label = (text) => plain(narrow() ? text.replace(/ (?=\S+$)/, "\n") : text).replace("\n", "<br>");

function draw(element, traces, { x = {}, y = {}, ...layout }) {
  const axis = { gridcolor: colour("line"), zerolinecolor: colour("quiet"), automargin: true, fixedrange: narrow() };
  Plotly.react(element, traces, {
    height: 300, margin: { l: 8, r: 12, t: 30, b: 8 }, colorway: SERIES, showlegend: true,
    paper_bgcolor: "transparent", plot_bgcolor: "transparent",
    font: { color: colour("text"), family: "system-ui, sans-serif", size: narrow() ? 10 : 12 },
    legend: { orientation: "h", x: 0, y: 1, yanchor: "bottom" },
    xaxis: { ...axis, ...x }, yaxis: { ...axis, ...y }, ...layout,
  }, { responsive: true, displayModeBar: false });
}

function drawChanges(element, { rows }) {
  const traces = Object.entries(VERDICTS).map(([verdict, [tone, symbol]]) => {
    const own = rows.filter((row) => row.verdict === verdict);
    return {
      name: verdict, mode: "markers", y: own.map((row) => label(row.name)), x: own.map((row) => row.change),
      marker: { color: colour(tone), symbol, size: 9 },
      error_x: { array: own.map((r) => r.high - r.change), arrayminus: own.map((r) => r.change - r.low), color: colour(tone), width: 0 },
    };
  });
  draw(element, traces.filter((trace) => trace.x.length), {
    height: 80 + (narrow() ? 32 : 24) * rows.length,
    x: { tickformat: "+.0%", rangemode: "tozero" }, y: { type: "category", range: [rows.length - 0.5, -0.5], dtick: 1 },
  });
}

function drawSeries(element, chart) {
  const sideways = chart.kind === "phases";
  const traces = chart.traces.map((trace, at) => ({
    name: plain(trace.name),
    ...(sideways ? { x: trace.y, y: trace.x.map(plain), mode: "markers" } : { x: trace.x, y: trace.y, mode: "lines+markers" }),
    ...(chart.kind === "bars"
      ? { type: "bar", mode: undefined, marker: { pattern: { shape: PATTERNS[at % 4] } } }
      : { marker: { symbol: SYMBOLS[at % 6] + (sideways && at ? "-open" : ""), size: sideways && at ? 12 : 8 }, line: { dash: DASHES[at % 4] } }),
  }));
  const values = { title: { text: chart.y }, rangemode: "tozero" };
  const steps = [...new Set(chart.traces.flatMap((trace) => trace.x))];
  const ticks = steps.every(Number.isInteger) && steps.length < 12 ? { tickvals: steps } : {};
  draw(element, traces, sideways
    ? { height: 110 + 22 * steps.length, x: values, y: { type: "category", categoryorder: "category descending", dtick: 1 } }
    : { x: { title: { text: chart.x }, ...ticks }, y: values });
}

function drawTimeline(box, requests) {
  const element = box.querySelector(".chart");
  const picker = box.querySelector(".request");
  const numbers = requests.map((_, at) => at + 1);
  const span = (name, from, to, shape) => ({
    type: "bar", orientation: "h", name, y: numbers, base: requests.map((r) => r[from]),
    x: requests.map((r) => r[to] - r[from]), marker: { pattern: { shape } }, hovertemplate: "request %{y}<extra></extra>",
  });
  draw(element, [span("generating", "first_token", "ended", ""), span("waiting for the first token", "sent", "first_token", "/")], {
    barmode: "overlay", height: Math.min(520, 130 + 20 * requests.length),
    x: { title: { text: "seconds into the last round" } },
    y: { autorange: "reversed", title: { text: "request" }, dtick: Math.ceil(requests.length / 20) },
  });
  picker.replaceChildren(...numbers.map((number) => new Option(number)));
  picker.onchange = () => {
    const r = requests[picker.selectedIndex];
    const ms = (to) => `${Math.round(1000 * (r[to] - r.sent))} ms`;
    box.querySelector("pre").textContent =
      `${r.prompt_tokens ?? "?"} tokens in, ${r.output_tokens ?? "?"} out · first token after ${ms("first_token")} · ` +
      `ended after ${ms("ended")} (${r.finish_reason ?? "failed"})\n\n${r.prompt ? `> ${r.prompt}\n\n` : ""}${r.text}`;
  };
  picker.onchange();
  element.removeAllListeners("plotly_click");
  element.on("plotly_click", (event) => {
    picker.selectedIndex = event.points[0].pointIndex;
    picker.onchange();
  });
}

function drawHistory(box, series) {
  const marked = Object.keys(series.changes);
  draw(box.querySelector(".chart"), [
    { name: plain(series.metric), x: series.x, y: series.y, mode: series.y.length > 100 ? "lines" : "lines+markers" },
    {
      name: "the setup changed", mode: "markers", x: marked.map((at) => series.x[at]), y: marked.map((at) => series.y[at]),
      text: marked.map((at) => series.changes[at].map(plain).join("<br>")), hovertemplate: "%{text}<extra></extra>",
      marker: { symbol: "diamond-open", size: 13, line: { width: 2 } },
    },
  ], { y: { rangemode: "tozero" } });
}

function render() {
  for (const section of document.querySelectorAll(".preset")) {
    const data = JSON.parse(section.querySelector("script").textContent);
    for (const box of section.querySelectorAll("[data-charts]")) {
      box.replaceChildren();
      const charts = data[box.dataset.charts];
      // All cards go in first, so that each chart is drawn at its final width.
      const elements = charts.map((chart) => {
        const card = box.appendChild(document.createElement("div"));
        card.appendChild(document.createElement(chart.kind === "changes" ? "h2" : "h3")).textContent = chart.title;
        return card.appendChild(document.createElement("div"));
      });
      charts.forEach((chart, at) => (chart.kind === "changes" ? drawChanges : drawSeries)(elements[at], chart));
    }
    for (const box of section.querySelectorAll("[data-picker]")) {
      const choices = data[box.dataset.picker];
      const picker = box.querySelector("select");
      const timeline = box.dataset.picker === "timelines";
      picker.replaceChildren(...Object.keys(choices).map((name) => new Option(name, name)));
      if (timeline) picker.selectedIndex = picker.length - 1;
      picker.onchange = () => (timeline ? drawTimeline : drawHistory)(box, choices[picker.value]);
      picker.onchange();
    }
  }
}

render();
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", render);
