// The view of a run's episodes or records: filtered, searched, of one step, or of one record through the run.

function listView(place) {
  const results = element("div");
  const sources = menu("source", [["", "all"], ...(place.source ? [[place.source, place.source]] : [])], place.source, submit);

  function submit(event) {
    event.preventDefault();
    const asked = Object.fromEntries(new FormData(form));
    go({ view: "list", ...asked, ...(asked.run === place.run ? {} : { log: null }) }); // another run may have other logs
  }

  const input = (name, more) => element("input", { name, type: "number", step: "any", value: place[name], ...more });
  const choice = (name, choices) => menu(name, choices, place[name], submit);
  const logs = [...new Set([place.log, ...(runs.find((run) => run.name === place.run)?.logs ?? [])])];
  const [value, isEpisodes] = [valueName(place), place.log === "episodes"];
  const form = element(
    "form.controls",
    { onsubmit: submit },
    field("Run", choice("run", runs.map((run) => [run.name, run.name]))),
    field("Log", choice("log", logs.map((log) => [log, log]))),
    isEpisodes && field("Split", choice("split", [["", "training"], ["eval", "held out"]])),
    field("Step", input("step", { step: 1 })),
    field("Record", input("record", { step: 1 })),
    field("Source", sources),
    field(`Least ${value}`, input("low")),
    field(`Most ${value}`, input("high")),
    isEpisodes && field("Failed", choice("failed", [["", "any"], ["true", "yes"], ["false", "no"]])),
    field("Order", choice("order", [["", "by step"], ["highest", `highest ${value}`], ["lowest", `lowest ${value}`]])),
    field("Search the replies", input("search", { type: "search", step: null, "data-key": "/" })),
    element("button", "Show"),
  );

  function show(answer) {
    const known = [...sources.options].map((option) => option.value);
    for (const source of answer.sources) if (!known.includes(source)) sources.append(element("option", { value: source }, source));
    const isGrouped = place.step && isEpisodes && !place.order;
    return [
      problems(answer.problems),
      stored && note("This file holds only a sample of the rows. To see them all, run isograd view on the run."),
      answer.share && overSteps(`Share of the ${place.log} that hold “${place.search}”`, answer.share, place),
      answer.course && overSteps(`The ${value} of record ${place.record}`, answer.course, place),
      heading(answer, place),
      !answer.total && answer.progress === 1 && note(whyEmpty(answer, place)),
      isGrouped ? groups(answer.rows, place) : answer.rows.map((row) => element("section.card.pair", asked(row, place), reply(row, place))),
    ];
  }

  return { nodes: [form, results], refresh: () => keepAsking(results, "rows", place, show) };
}

function overSteps(title, curve, place) {
  return chart(title).update([{ curve, style: 0, open: (step) => ({ ...place, step, page: null }) }]);
}

function heading(answer, place) {
  const page = Number(place.page ?? 0);
  const toStep = (text, step, key) => Number.isInteger(step) && link(text.replace("N", step), { ...place, step, page: null }, key);
  return element(
    "div.heading",
    element("h2", place.step ? `Step ${place.step}: ` : "", `${figure(answer.total)} ${answer.total === 1 ? place.log.slice(0, -1) : place.log}`),
    toStep("← Step N", answer.earlier, "["),
    toStep("Step N →", answer.later, "]"),
    page > 0 && link("← Page", { ...place, page: page - 1 }, "p"),
    answer.pages > 1 && element("span.name", `Page ${figure(page + 1)} of ${figure(answer.pages)}`),
    page + 1 < answer.pages && link("Page →", { ...place, page: page + 1 }, "n"),
  );
}

function whyEmpty(answer, place) {
  const run = runs.find((own) => own.name === place.run);
  if (!run.logs.includes(place.log)) {
    if (place.split === "eval" && run.logs.length) return "This run samples no held-out replies. To get some, train with --reward.";
    return "This run has logged none. They appear after its first step, unless an earlier release of isograd ran it.";
  }
  if (answer.unfiltered === 0 && (answer.earlier || answer.later)) {
    return "This step has none: it may train again on an earlier step's episodes, or be the evaluation before training. Go to a step beside it.";
  }
  return "Nothing passes these filters. Clear one of them.";
}

/** Show each group's best episode beside its worst, and the others on request. */
function groups(rows, place) {
  return [...Map.groupBy(rows, (row) => row.group).values()].map((group) => {
    const [best, ...others] = group.toSorted((a, b) => (b.reward ?? -Infinity) - (a.reward ?? -Infinity) || 0);
    const worst = others.pop();
    const isWhole = group.length === best.group_size;
    const isRanked = isWhole && worst && worst.reward !== best.reward;
    return element(
      "section.card",
      asked(best, place),
      !isWhole && note(`${group.length} of this group's ${best.group_size} episodes are shown.`),
      isWhole && worst && !isRanked && best.reward !== null && note("All of these have the same reward, so comparing them teaches nothing."),
      element("div.pair", reply(best, place, isRanked && "▲ Best"), worst && reply(worst, place, isRanked && "▼ Worst")),
      others.length > 0 && element("details", element("summary", `${others.length} more`), element("div.pair", others.map((row) => reply(row, place)))),
    );
  });
}

function recordLink(row, place) {
  const whole = { view: "list", run: place.run, log: place.log, split: row.split === "eval" ? "eval" : null, record: row.record };
  return Number.isInteger(row.record) && link(`Record ${row.record}`, whole, place.view === "row" ? "r" : null);
}

function asked(row, place) {
  const facts = element("div.facts", !place.step && fact("step", row.step), recordLink(row, place), fact("source", row.source), fact("answer", row.answer));
  return element("div.asked", facts, element("p.text", row.prompt));
}

function reply(row, place, title) {
  const facts = element(
    "div.facts",
    title && element("strong", title),
    fact(valueName(place), row[valueName(place)] ?? "none"),
    fact("advantage", row.advantage),
    row.stopped === false && element("span.tag", "truncated"),
    row.label === false && element("span.tag", "to avoid"),
    row.failure && element("span.tag", "failed"),
  );
  const rejected = row.rejected && element("p.text", element("span.name", "rejected: "), row.rejected);
  const href = address({ view: "row", run: place.run, log: place.log, number: row.number });
  const lean = row.advantage > 0 ? ".up" : row.advantage < 0 ? ".down" : "";
  return element(`a.reply${lean}`, { href }, facts, element("p.text", row.failure || row.reply || element("span.name", "(empty)")), rejected);
}
