// The view of the curves: a card for each metric, with all runs in it.

const FIRST_METRICS = ["reward", "loss", "accuracy", "grad_norm", "reply_length", "sampled_entropy", "kl_mean"];
const STEPS_WORTH_SMOOTHING = 30;
const NOT_OPTIONS = ["output", "left_to_defaults", "format_version"];

function curvesView(place) {
  const [top, grid, bottom] = [element("div"), element("div.grid"), element("div")];
  const cards = new Map();
  const isLong = runs.some((run) => run.curves.loss?.x.length > STEPS_WORTH_SMOOTHING);
  const settings = { smoothing: place.smoothing ?? (isLong ? "0.6" : "0"), metric: place.metric ?? "" };

  function refresh() {
    const wanted = [...panels()].filter(([title]) => title.toLowerCase().includes(settings.metric.toLowerCase()));
    const alarms = runs.flatMap((run) => run.alarms.map((alarm) => alarm.step));
    const smoothing = Math.min(Number(settings.smoothing) || 0, 0.99);
    for (const [title, lines] of wanted) {
      if (!cards.has(title)) cards.set(title, chart(title));
      cards.get(title).update(lines, { smoothing, alarms });
    }
    const shown = wanted.map(([title]) => cards.get(title));
    if (shown.length !== grid.children.length || shown.some((card, index) => card !== grid.children[index])) fill(grid, shown);
    const hint = settings.metric ? "No metric has that in its name. Clear the box." : "No step has ended yet. The curves appear as soon as one has.";
    update(top, runs.map(runNotices), !shown.length && note(hint));
    const options = JSON.stringify(runs.map((run) => run.options));
    if (bottom.shown !== options) fill(bottom, optionsTable());
    bottom.shown = options;
  }

  function change({ target }) {
    settings[target.name] = target.value;
    history.replaceState(null, "", address({ ...place, ...settings }));
    refresh();
  }

  const controls = element(
    "div.controls",
    field("Metric", element("input", { name: "metric", type: "search", value: settings.metric, oninput: change, "data-key": "/" })),
    field("Smoothing", element("input", { name: "smoothing", type: "range", max: 0.99, step: 0.01, value: settings.smoothing, oninput: change })),
    note("Click a point to read its step. Drag to zoom, and double-click to go back. ◇ is held out."),
  );
  return { nodes: [controls, bottom, top, grid], refresh };
}

/** Return each card's lines, by its title. A single run's reward parts share a card, and so do its sources. */
function panels() {
  const found = new Map();
  for (const [index, run] of runs.entries()) {
    for (const name of new Set(Object.keys(run.curves).map((name) => name.replace(/^eval_/, "")))) {
      const isMinusReward = name === "loss" && run.curves.reward;
      const [, source, measure] = name.match(/^by\/(.*)\/([^/]*)$/s) ?? [];
      const open = (step, split) => ({ ...listPlace(run, split), step, source });
      const line = { curve: run.curves[name], heldOut: isMinusReward ? null : run.curves[`eval_${name}`], open };
      const part = name.match(/^reward\/(.*)/s)?.[1];
      const shared = runs.length === 1 && (source ? `${measure} by source` : part && "parts of the reward");
      const lines = found.get(shared || name) ?? [];
      const label = shared ? { name: source ?? part, style: lines.length } : { name: runs.length > 1 && run.name, style: index };
      found.set(shared || name, [...lines, { ...line, ...label }]);
    }
  }
  const rank = (title) => {
    const place = FIRST_METRICS.indexOf(title);
    return /^(reward\/|by\/|parts of)| by source$/.test(title) ? (found.has("reward") ? 0.5 : 1.5) : place < 0 ? 99 : place;
  };
  return new Map([...found].sort(([a], [b]) => rank(a) - rank(b)));
}

/** Return the place of a run's list of rows. A method that trains on a data set has episodes only when held out. */
function listPlace(run, split) {
  const log = run.logs.includes("records") && split !== "eval" ? "records" : "episodes";
  return { view: "list", run: run.name, log, split: split === "eval" ? split : null, order: log === "records" ? "highest" : null };
}

function runNotices(run) {
  const name = runs.length > 1 ? `${run.name}: ` : "";
  const alarm = ({ step, text }) => element("p.alarm", "⚠ ", name, link(`Step ${step}`, { ...listPlace(run), step }), `: ${text}`);
  const [earlier, latest] = [run.alarms.slice(0, -3), run.alarms.slice(-3)];
  const folded = earlier.length > 0 && element("details", element("summary", `${name}${earlier.length} earlier alarms`), earlier.map(alarm));
  return [problems(run.problems.map((text) => name + text)), folded, latest.map(alarm)];
}

function optionsTable() {
  const names = [...new Set(runs.flatMap((run) => Object.keys(run.options)))].filter((name) => !NOT_OPTIONS.includes(name));
  const differs = (name) => new Set(runs.map((run) => JSON.stringify(run.options[name]))).size > 1;
  const table = (shown) =>
    element(
      "div.scrolls",
      element(
        "table",
        element("tr", element("th", "Option"), runs.map((run, index) => element("th", swatch(index), run.name))),
        shown.map((name) => element("tr", element("td.name", name), runs.map((run) => element("td", asText(run.options[name] ?? "–"))))),
      ),
    );
  const differing = names.filter(differs);
  const comparison = differing.length ? table(differing) : runs.length > 1 && note("These runs have the same options.");
  return [comparison, element("details", element("summary", "All options"), table(names))];
}
