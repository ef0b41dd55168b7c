// The server renders every page. This script refreshes the [data-live] regions, draws the charts and fills the email frames.

const POLL_INTERVAL_MS = 2000;
const POLL_TIMEOUT_MS = 15_000;
const MIN_CHART_SPAN_MS = 20_000;
const MAX_CHART_SPAN_MS = 120_000;
const [CHART_WIDTH, CHART_HEIGHT] = [600, 100];
const SERIES_COLOR_COUNT = 6; // the .series-N classes in console.css

const lastHtmlByRegion = new Map();
const samples = []; // the readings of each poll, oldest first

function fillEmailFrames(root) {
  for (const frame of root.querySelectorAll("iframe[data-email]")) {
    const fillFrame = () => {
      const sandbox = frame.contentDocument?.querySelector("iframe");
      if (sandbox) sandbox.srcdoc = `<base target="_blank">${frame.dataset.email}`;
    };
    frame.addEventListener("load", fillFrame);
    fillFrame();
  }
}

function createElement(tag, attributes = {}, ...children) {
  const isSvg = ["svg", "path"].includes(tag);
  const element = isSvg ? document.createElementNS("http://www.w3.org/2000/svg", tag) : document.createElement(tag);
  for (const [name, value] of Object.entries(attributes)) element.setAttribute(name, value);
  element.append(...children);
  return element;
}

// A counter's reading is [count, reportedAt], and its points are rates. They divide by the gateway's report times,
// because with the poll times a gateway would appear to exceed its limit. A restart resets the count to 0.
function computePoints(chart, name) {
  const points = samples.map(({ time, readings }) => [time, readings[chart.dataset.chart][name]]).filter(([, value]) => value != null);
  if (!("counter" in chart.dataset)) return points;
  return points.slice(1).map(([time, [count, reportedAt]], index) => {
    const [, [previousCount, previousReportedAt]] = points[Math.max(index - 1, 0)];
    const hasNewReport = previousReportedAt && reportedAt > previousReportedAt;
    return [time, hasNewReport ? Math.max(count - previousCount, 0) / (reportedAt - previousReportedAt) : 0];
  });
}

function roundUpAxisLimit(value) {
  const magnitude = 10 ** Math.floor(Math.log10(value));
  return [1, 2, 3, 4, 6, 8, 10].find((factor) => factor * magnitude >= value) * magnitude;
}

function drawChart(chart) {
  const { time: now, readings } = samples.at(-1);
  const series = Object.keys(readings[chart.dataset.chart]).map((name) => [name, computePoints(chart, name)]);
  const maxValue = roundUpAxisLimit(Math.max(10, ...series.flatMap(([, points]) => points.map(([, value]) => value))));
  const spanMs = Math.min(Math.max(now - samples[0].time, MIN_CHART_SPAN_MS), MAX_CHART_SPAN_MS);
  const formatValue = (value) => Math.round(value).toLocaleString("en");
  const formatPoint = ([time, value]) => `${CHART_WIDTH * (1 - (now - time) / spanMs)},${CHART_HEIGHT * (1 - value / maxValue)}`;
  const getSeriesClass = (index) => `series-${index % SERIES_COLOR_COUNT}`;
  const paths = series.flatMap(([, points], index) => {
    if (!points.length) return [];
    const line = `M${points.map(formatPoint).join("L")}`;
    const area = `${line}V${CHART_HEIGHT}L${formatPoint([points[0][0], 0])}Z`;
    return Object.entries({ area, line }).map(([kind, d]) => createElement("path", { class: `${kind} ${getSeriesClass(index)}`, d }));
  });
  const gridLines = [0, CHART_HEIGHT / 2, CHART_HEIGHT].map((y) => `M0,${y}H${CHART_WIDTH}`);
  const grid = createElement("path", { class: "grid", d: gridLines.join("") });
  const createAxis = (axis, labels) => createElement("div", { class: axis }, ...labels.map((label) => createElement("span", {}, label)));
  const legendItems = series.map(([name, points], index) => {
    const latest = createElement("b", {}, points.length ? formatValue(points.at(-1)[1]) : "–");
    return createElement("span", {}, createElement("i", { class: `dot ${getSeriesClass(index)}` }), `${name} `, latest);
  });
  const svgAttributes = { viewBox: `0 0 ${CHART_WIDTH} ${CHART_HEIGHT}`, preserveAspectRatio: "none", "aria-hidden": true };
  chart.replaceChildren(
    createAxis("y", [maxValue, maxValue / 2, 0].map(formatValue)),
    createElement("svg", svgAttributes, grid, ...paths),
    createAxis("x", [`${Math.round(spanMs / 1000)} s ago`, "now"]),
    createElement("p", { class: "legend" }, ...legendItems),
  );
}

function updateCharts(page) {
  const readings = page.querySelector("[data-readings]")?.dataset.readings;
  if (!readings) return;
  samples.push({ time: Date.now(), readings: JSON.parse(readings) });
  while (samples[0].time < Date.now() - MAX_CHART_SPAN_MS) samples.shift();
  document.querySelectorAll("[data-chart]").forEach(drawChart);
}

// Replaces the regions that differ in `page`, except those in use. Returns whether every region is now up to date.
function replaceRegions(page) {
  const newRegions = [...page.querySelectorAll("[data-live]")];
  const isUpToDate = (newRegion) => lastHtmlByRegion.get(newRegion.id) === newRegion.innerHTML;
  for (const newRegion of newRegions) {
    const region = document.getElementById(newRegion.id);
    const isInUse = region.querySelector(":popover-open, button:active, a:active, details:hover");
    if (isInUse || isUpToDate(newRegion)) continue;
    const scrollOffsets = [...region.querySelectorAll(".scroll, .phone")].map((box) => [box.scrollLeft, box.scrollTop]);
    const focused = [...region.querySelectorAll("a, button")].find((control) => control === document.activeElement);
    lastHtmlByRegion.set(newRegion.id, newRegion.innerHTML);
    region.replaceChildren(...document.importNode(newRegion, true).childNodes);
    // Restore the focus by markup, not by index, so that Enter cannot press another button that has moved to that index.
    const replacement = focused && [...region.querySelectorAll("a, button")].find((control) => control.isEqualNode(focused));
    replacement?.focus({ preventScroll: true });
    region.querySelectorAll(".scroll, .phone").forEach((box, index) => box.scrollTo(...(scrollOffsets[index] ?? [0, 0])));
    fillEmailFrames(region);
  }
  return newRegions.every(isUpToDate);
}

async function pollPage() {
  let isFinal = false;
  if (!document.hidden) {
    try {
      const response = await fetch(location.href, { signal: AbortSignal.timeout(POLL_TIMEOUT_MS) });
      if (response.redirected) return location.assign(response.url); // signed out
      if (!response.ok) throw new Error(response.statusText);
      const page = new DOMParser().parseFromString(await response.text(), "text/html");
      isFinal = replaceRegions(page) && !page.querySelector("[data-poll]");
      updateCharts(page);
      document.getElementById("stale").hidden = true;
    } catch {
      document.getElementById("stale").hidden = false;
    }
  }
  if (!isFinal) setTimeout(pollPage, POLL_INTERVAL_MS);
}

for (const region of document.querySelectorAll("[data-live]")) lastHtmlByRegion.set(region.id, region.innerHTML);
fillEmailFrames(document);
updateCharts(document);
if (document.querySelector("[data-poll]")) setTimeout(pollPage, POLL_INTERVAL_MS / 2);

// Mark the pressed button as busy, because an upload or an exact dry run can be slow.
addEventListener("submit", (event) => event.submitter?.setAttribute("aria-busy", "true"));
addEventListener("pageshow", () => document.querySelector("[aria-busy]")?.removeAttribute("aria-busy"));
