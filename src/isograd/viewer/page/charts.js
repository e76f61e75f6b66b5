// Draw charts with Plotly. It reads markup in names, so it is given numbers alone, and the legends are our own.

// Okabe and Ito's colours, which people with any common colour blindness can tell apart.
const COLOURS = ["#2f86c9", "#e69f00", "#009e73", "#cc79a7", "#56b4e9", "#d55e00", "#8a8f98"];
const DASHES = ["solid", "dash", "dot"];
const MOST_POINTS = 600;

const styleOf = (index) => ({ color: COLOURS[index % COLOURS.length], dash: DASHES[Math.floor(index / COLOURS.length) % 3] });

function swatch(index) {
  const { color, dash } = styleOf(index);
  return element("span.swatch", { style: `border-top: 3px ${{ dash: "dashed", dot: "dotted" }[dash] ?? dash} ${color}` });
}

/** Return an exponential moving average, without the pull towards 0 at its start. */
function smoothed(values, weight) {
  let sum = 0;
  return values.map((value, index) => (sum = weight * sum + (1 - weight) * value) / (1 - weight ** (index + 1)));
}

/** Keep the lowest and the highest point of each stretch of a long curve, so that no spike is lost. */
function thinned(x, y, [from, to] = [-Infinity, Infinity]) {
  const shown = [...x.keys()].filter((index) => (x[index + 1] ?? x[index]) >= from && (x[index - 1] ?? x[index]) <= to);
  const size = Math.ceil((2 * shown.length) / MOST_POINTS);
  const kept = [];
  for (let start = 0; start < shown.length; start += size) {
    const stretch = shown.slice(start, start + size).sort((a, b) => y[a] - y[b]);
    kept.push(...new Set([stretch[0], stretch.at(-1)].sort((a, b) => a - b)));
  }
  return { x: kept.map((index) => x[index]), y: kept.map((index) => y[index]) };
}

function tracesOf(line, smoothing, range) {
  const style = styleOf(line.style);
  const traces = [];
  if (line.curve) {
    const { x, y } = line.curve;
    const isSmoothed = smoothing > 0 && x.length > 2;
    const shared = { meta: { split: "train", says: isSmoothed ? ", smoothed" : "" }, mode: x.length < 30 ? "lines+markers" : "lines", marker: { size: 4, color: style.color } };
    if (isSmoothed) traces.push({ ...thinned(x, y, range), mode: "lines", line: { ...style, width: 1 }, opacity: 0.3, hoverinfo: "skip" });
    traces.push({ ...shared, ...thinned(x, isSmoothed ? smoothed(y, smoothing) : y, range), line: { ...style, width: 2 } });
  }
  if (line.heldOut) {
    const marker = { symbol: "diamond-open", size: 9, color: style.color, line: { width: 2 } };
    traces.push({ ...line.heldOut, meta: { split: "eval", says: ", held out" }, mode: "markers", marker });
  }
  return traces.map((trace) => ({ ...trace, line_of: line }));
}

const whenNear = new IntersectionObserver((entries) => {
  for (const { target, isIntersecting } of entries) {
    target.isNear = isIntersecting;
    if (!target.isConnected) forget(target);
    else if (isIntersecting && target.isStale) setTimeout(() => draw(target));
  }
});

function forget(plot) {
  whenNear.unobserve(plot);
  Plotly.purge(plot);
}

/**
 * Return a card that is drawn once it is scrolled to. `update` gives it lines, each with a `curve` and `heldOut` points
 * of {x, y}, a `style`, a `name`, and `open(step, split)`, which returns the place that a point leads to.
 */
function chart(title) {
  const [plot, legend] = [element("div.plot"), element("div.legend")];
  const card = element("section.card", element("h3", title), plot, legend);
  card.update = (lines, { smoothing = 0, alarms = [] } = {}) => {
    Object.assign(plot, { content: { lines, smoothing, alarms }, isStale: true });
    fill(legend, lines.map(legendEntry));
    if (plot.isNear) draw(plot);
    return card;
  };
  whenNear.observe(plot);
  return card;
}

function legendEntry(line) {
  const last = (curve, split, mark) => curve?.x.length > 0 && link(mark + figure(curve.y.at(-1)), line.open(curve.x.at(-1), split));
  return element("span", swatch(line.style), line.name, last(line.curve, "train", ""), last(line.heldOut, "eval", "◇ "));
}

function draw(plot) {
  if (!plot.isConnected) return;
  const { lines, smoothing, alarms } = plot.content;
  const traces = lines.flatMap((line) => tracesOf(line, smoothing, plot.zoom));
  const axis = { gridcolor: "#8883", zeroline: false, automargin: true, exponentformat: "e", nticks: 6 };
  const lastStep = Math.max(...traces.map((trace) => trace.x.at(-1) ?? 0));
  const alarm = (step) => ({ type: "line", x0: step, x1: step, yref: "paper", y0: 0, y1: 1, line: { color: "#d55e00", width: 1.5, dash: "dot" } });
  const layout = {
    height: 190,
    margin: { l: 44, r: 10, t: 6, b: 24 },
    font: { color: getComputedStyle(plot).color, size: 11, family: "system-ui, sans-serif" },
    paper_bgcolor: "#0000",
    plot_bgcolor: "#0000",
    xaxis: { ...axis, dtick: lastStep < 6 ? 1 : undefined },
    yaxis: axis,
    shapes: alarms.map(alarm),
    showlegend: false,
    hovermode: "closest",
    hoverdistance: -1,
    uirevision: "kept",
  };
  const data = traces.map(({ line_of, meta, ...trace }) => ({
    ...trace,
    hovertemplate: trace.hoverinfo ? undefined : `step %{x}${meta.says}: %{y:.4g}<extra></extra>`,
  }));
  const isNew = !plot.traces;
  Object.assign(plot, { traces, isStale: false });
  Plotly.react(plot, data, layout, { displayModeBar: false, responsive: true, showTips: false });
  if (!isNew) return;
  plot.on("plotly_click", ({ points: [point] }) => {
    const { line_of, meta } = plot.traces[point.curveNumber];
    go(line_of.open(point.x, meta.split));
  });
  plot.on("plotly_relayout", (change) => {
    if (!("xaxis.range[0]" in change || "xaxis.autorange" in change)) return;
    plot.zoom = change["xaxis.autorange"] ? undefined : [change["xaxis.range[0]"], change["xaxis.range[1]"]];
    draw(plot);
  });
}
