"use strict";
const SYMBOLS = ["circle", "square", "diamond", "triangle-up", "cross", "x"];
const DASHES = ["solid", "dash", "dot", "dashdot"];
const PATTERNS = ["", "/", ".", "x"];
const SERIES = ["#3987e5", "#e0802b", "#2ea583", "#b56ad6", "#d75c77", "#8a939c"];
const MOST_CHANGES = 10;
const VERDICTS = { regression: ["red", "x"], inconclusive: ["yellow", "diamond-open"], pass: ["green", "circle"] };

const colour = (name) => getComputedStyle(document.documentElement).getPropertyValue(`--${name}`).trim();
// Plotly reads a subset of HTML in its labels.
const plain = (text) => String(text).replace(/&/g, "&amp;").replace(/</g, "&lt;").replace(/>/g, "&gt;");
const narrow = () => window.innerWidth < 640;
const label = (row) =>
  `${plain(row.name).replace(/ (?=\S+$)/, narrow() ? "<br>" : " ")} (${row.worse === "left" ? "← worse" : "worse →"})`;
const ms = (request, to) => `${Math.round(1000 * (request[to] - request.sent)).toLocaleString("en")} ms`;
const add = (parent, tag, text = "") => Object.assign(parent.appendChild(document.createElement(tag)), { textContent: text });

function draw(element, traces, { x = {}, y = {}, ...layout }) {
  const axis = { gridcolor: colour("line"), zerolinecolor: colour("quiet"), automargin: true, fixedrange: narrow() };
  Plotly.react(element, traces, {
    height: 300, margin: { l: 8, r: 12, t: 30, b: 8 }, colorway: SERIES, showlegend: true,
    dragmode: narrow() ? false : "zoom", // or a swipe on a chart would not scroll the page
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
      name: verdict, mode: "markers", y: own.map((row) => label(row)), x: own.map((row) => row.change),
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
    ...(sideways ? { x: trace.y, y: trace.x.map(plain), mode: "markers" } : { x: trace.x, y: trace.y, mode: chart.kind === "points" ? "markers" : "lines+markers" }),
    ...(chart.kind === "bars"
      ? { type: "bar", mode: undefined, marker: { pattern: { shape: PATTERNS[at % 4] } } }
      : { marker: { symbol: SYMBOLS[at % 6] + (sideways && at ? "-open" : ""), size: sideways && at ? 12 : 8 }, line: { dash: DASHES[at % 4] } }),
  }));
  const values = { title: { text: plain(chart.y) }, rangemode: chart.kind === "points" ? "normal" : "tozero" };
  const steps = [...new Set(chart.traces.flatMap((trace) => trace.x))];
  const ticks = steps.every(Number.isInteger) && steps.length < 12 ? { tickvals: steps } : {};
  draw(element, traces, sideways
    ? { height: 110 + 22 * steps.length, x: values, y: { type: "category", categoryorder: "category descending", dtick: 1 } }
    : { x: { title: { text: chart.x }, ...ticks }, y: values });
}

function drawTimeline(box, { requests, count, slowest }, isNew) {
  const element = box.querySelector(".chart");
  const picker = box.querySelector(".request");
  const span = (name, from, to, shape) => ({
    type: "bar", orientation: "h", name, y: requests.map((r) => r.number), base: requests.map((r) => r[from]),
    x: requests.map((r) => r[to] - r[from]), marker: { pattern: { shape } }, hovertemplate: "request %{y}<extra></extra>",
  });
  draw(element, [span("generating", "first_token", "ended", ""), span("waiting for the first token", "sent", "first_token", "/")], {
    barmode: "overlay", height: Math.min(520, 130 + 20 * requests.length),
    x: { title: { text: "seconds into the test" } },
    y: { autorange: "reversed", title: { text: "request" }, dtick: Math.ceil(count / 20) },
  });
  if (!isNew) return;
  box.querySelector("p").textContent = requests.length < count
    ? `These are the ${requests.length} slowest of its ${count} requests, with any that failed. requests.jsonl.gz in the run's folder has them all.`
    : `These are all of its ${count} request(s).`;
  const name = (r) => `${r.number}: ${r.phase}, ${ms(r, "ended")}${r.failed ? ", failed" : r.number === slowest ? ", the slowest" : ""}`;
  picker.replaceChildren(...requests.map((r) => new Option(name(r), r.number)));
  picker.value = slowest;
  picker.onchange = () => {
    const r = requests[picker.selectedIndex];
    box.querySelector("pre").textContent =
      `${r.prompt_tokens ?? "?"} tokens in, ${r.output_tokens ?? "?"} out · first token after ${ms(r, "first_token")} · ` +
      `ended after ${ms(r, "ended")} (${r.finish_reason ?? "failed"})\n\n${r.prompt ? `> ${r.prompt}\n\n` : ""}${r.text}`;
  };
  picker.onchange();
  element.removeAllListeners("plotly_click");
  element.on("plotly_click", (event) => {
    picker.selectedIndex = event.points[0].pointIndex;
    picker.onchange();
  });
}

function drawHistory(box, series) {
  const marked = Object.keys(series.changes).map(Number);
  const points = (name, places, marker) => ({
    name, mode: "markers", x: places.map((at) => series.x[at]), y: places.map((at) => series.y[at]), marker, hoverinfo: "skip",
  });
  const traces = [
    {
      name: plain(series.metric), x: series.x, y: series.y, mode: series.y.length > 100 ? "lines" : "lines+markers",
      text: series.y.map((_, at) => (series.changes[at] ?? []).map((change) => `<br>${plain(change)}`).join("")),
      hovertemplate: "%{y}%{text}<extra></extra>",
    },
    points("the setup changed", marked, { symbol: "diamond-open", size: 13, line: { width: 2 } }),
    points("this run", series.own === null ? [] : [series.own], { symbol: "star", size: 14, color: colour("text") }),
  ];
  draw(box.querySelector(".chart"), traces.filter((trace) => trace.x.length), {
    hovermode: "x", y: { rangemode: "tozero", title: { text: plain(series.axis) } },
  });
  const list = box.querySelector("ul");
  list.replaceChildren();
  for (const at of marked.slice(-MOST_CHANGES).reverse()) {
    const when = `${series.x[at].slice(0, 16).replace("T", " ")}${at === series.own ? " (this run)" : ""}`;
    add(list, "li", `${when}: from ${series.y[at - 1]} to ${series.y[at]}, with ${series.changes[at].join("; ")}`);
  }
  if (marked.length > MOST_CHANGES) add(list, "li", `The chart has ${marked.length - MOST_CHANGES} earlier changes.`);
}

// Gives a function for each chart, which draws it again and keeps what the reader has chosen.
function build(section) {
  const data = JSON.parse(section.querySelector("script").textContent);
  const painters = [];
  for (const box of section.querySelectorAll("[data-charts]")) {
    for (const chart of data[box.dataset.charts]) {
      const card = add(box, "div");
      add(card, "h3", chart.title);
      const element = add(card, "div");
      painters.push(() => (chart.kind === "changes" ? drawChanges : drawSeries)(element, chart));
    }
  }
  for (const box of section.querySelectorAll("[data-picker]")) {
    const choices = data[box.dataset.picker];
    const picker = box.querySelector("select");
    const paint = (isNew) => (box.dataset.picker === "timelines" ? drawTimeline : drawHistory)(box, choices[picker.value], isNew);
    picker.replaceChildren(...Object.keys(choices).map((name) => new Option(name, name)));
    picker.onchange = () => paint(true);
    painters.push(paint);
  }
  return painters;
}

function linkSections(nav) {
  const rows = new Map();
  document.querySelectorAll("h2").forEach((heading, at) => {
    const name = heading.closest(".preset")?.dataset.name ?? "";
    if (!rows.has(name)) rows.set(name, add(nav, "p", name && `${name}:`));
    Object.assign(heading, { id: `part-${at}`, tabIndex: -1 });
    add(rows.get(name), "a", heading.textContent).href = `#${heading.id}`;
  });
}

async function copy(button) {
  const text = button.previousElementSibling;
  getSelection().selectAllChildren(text); // so that a browser which refuses still leaves it ready
  const done = await navigator.clipboard?.writeText(text.textContent).then(() => true, () => false);
  button.textContent = done ? "Copied" : "Selected";
}

// All cards go in first, so that each chart is drawn at its final width.
const painters = [...document.querySelectorAll(".preset")].flatMap(build);
painters.forEach((paint) => paint(true));
matchMedia("(prefers-color-scheme: dark)").addEventListener("change", () => painters.forEach((paint) => paint(false)));
document.querySelectorAll("nav").forEach(linkSections);
document.querySelectorAll(".copyable button").forEach((button) => button.addEventListener("click", () => copy(button)));
