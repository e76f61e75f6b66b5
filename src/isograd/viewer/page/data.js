// Get answers: from the server, or in a file of --html from the sample that it holds.

const stored = JSON.parse(document.getElementById("answers").textContent);

async function ask(question, query = {}) {
  if (stored) return answerFromFile(question, query);
  const token = new URLSearchParams(location.search).get("token");
  const response = await fetch(`/${question}?${parameters({ ...query, token })}`).catch(() => null);
  if (!response || response.status === 403) throw new Error("The viewer has ended. Run isograd view again.");
  const answer = await response.json();
  if (!response.ok) throw new Error(answer.error);
  return answer;
}

/** Ask until the server has read the whole log, and show each answer while `node` is on the page. */
async function keepAsking(node, question, query, show) {
  const turn = (node.turn = Symbol());
  try {
    for (let progress = 0; progress < 1; ) {
      const answer = await ask(question, query);
      if (!node.isConnected || node.turn !== turn) return;
      progress = answer.progress;
      const waiting = progress < 1 && note(`Reading the log: ${Math.floor(100 * progress)}% `, element("progress", { value: progress }));
      const text = JSON.stringify(answer);
      if (text !== node.shown) update(node, waiting, show(answer));
      node.shown = text;
    }
  } catch (error) {
    fill(node, problems([error.message]));
    node.shown = null;
  }
}

/** Do for the file's few rows what watched.py does for a whole log. */
function answerFromFile(question, query) {
  if (question === "overview") return stored;
  const sample = stored.runs.find((run) => run.name === query.run)?.sample?.[query.log] ?? [];
  if (question === "row") {
    const found = sample.find((row) => row.number === Number(query.number));
    if (!found) throw new Error("This file holds only a sample. To see every row, run isograd view on the run.");
    return found.whole;
  }
  const value = (row) => row[valueName(query)] ?? NaN;
  const holdsText = (row) => row.texts.some((text) => text.toLowerCase().includes(query.search.toLowerCase()));
  let rows = sample.filter(
    (row) =>
      (row.split ?? "train") === (query.split ?? "train") &&
      ["record", "source"].every((key) => !query[key] || String(row[key]) === query[key]) &&
      (!query.failed || String(Boolean(row.failure)) === query.failed) &&
      (!query.low || value(row) >= query.low) &&
      (!query.high || value(row) <= query.high),
  );
  const answer = { progress: 1, pages: 1, problems: [], sources: [...new Set(sample.flatMap((row) => row.source ?? []))] };
  if (query.search) {
    answer.share = meansByStep(rows, holdsText);
    rows = rows.filter(holdsText);
  } else if (query.record) {
    answer.course = meansByStep(rows, value);
  }
  if (query.step) {
    answer.unfiltered = sample.filter((row) => row.step === Number(query.step)).length;
    answer.earlier = rows.findLast((row) => row.step < query.step)?.step;
    answer.later = rows.find((row) => row.step > query.step)?.step;
    rows = rows.filter((row) => row.step === Number(query.step));
  }
  const sign = { highest: -1, lowest: 1 }[query.order] ?? 0;
  return { ...answer, total: rows.length, rows: rows.toSorted((a, b) => sign * (value(a) - value(b))) };
}

function meansByStep(rows, value) {
  const groups = [...Map.groupBy(rows, (row) => row.step)];
  const mean = (own) => own.reduce((sum, row) => sum + value(row), 0) / own.length;
  return { x: groups.map(([step]) => step), y: groups.map(([, own]) => mean(own)) };
}

function valueName(place) {
  return place.log === "records" ? "loss" : "reward";
}
