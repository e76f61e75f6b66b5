// The view of one episode or record: as a conversation, and as the tokens that the model read and was scored on.

// What tokens can be coloured by. `strength` is above 0 for blue and below 0 for orange.
const TOKEN_VALUES = {
  derivatives: { title: "derivative of the loss", strength: (x) => -x, legend: "Blue: the step pushes it up. Orange: down." },
  advantages: { title: "advantage", strength: (x) => x, legend: "Blue: above 0. Orange: below 0." },
  entropies: { title: "entropy", strength: (x) => x, legend: "Darker blue: the model was less sure." },
  logprobs: { title: "log-probability", strength: (x) => x, legend: "Darker orange: less likely." },
  sampler_logprobs: { title: "sampler's log-probability", strength: (x) => x, legend: "Darker orange: less likely." },
  ratios: { title: "ratio", strength: Math.log, least: 0.05, legend: "Blue: above 1. Orange: below 1." },
};

const tokenValue = (name) => (Object.hasOwn(TOKEN_VALUES, name) ? TOKEN_VALUES[name] : { title: name, strength: (x) => x, legend: "" });

function rowView(place) {
  const node = element("div");
  return { nodes: [node], refresh: () => keepAsking(node, "row", place, (answer) => answer.row && wholeRow(answer, place)) };
}

function wholeRow({ row, sequences, images, problems: found }, place) {
  const number = Number(place.number ?? 0);
  const ofStep = { ...listPlace(runs.find((run) => run.name === place.run), row.split), log: place.log, step: row.step };
  const entries = (values) => Object.entries(values ?? {}).map(([name, value]) => fact(name, value));
  const unplaced = new Set(Object.keys(images));
  const picture = (name) => {
    unplaced.delete(name);
    return Object.hasOwn(images, name) ? element("img", { src: images[name], alt: name }) : element("span.name", "[image]");
  };
  const conversation = (value, role, kind) => messagesOf(value, role).map((message) => turn(message, kind, picture));
  const turns = [
    conversation(row.prompt, "prompt", "context"),
    conversation(row.observation, "observation", "context"),
    row.rejected && element("h3", "Chosen"),
    conversation(row.messages ?? row.completion, "assistant"),
    row.rejected && [element("h3", "Rejected"), conversation(row.rejected)],
    (row.answer ?? null) !== null && element("div.turn.reference", element("span.name", "reference answer"), element("p.text", asText(row.answer))),
    unplaced.size > 0 && element("div.turn", element("span.name", "other images that the model saw"), [...unplaced].map(picture)),
  ];
  return [
    element(
      "div.heading",
      element("h2", `${place.log === "records" ? "A record" : row.split === "eval" ? "A held-out episode" : "An episode"} of ${place.run}`),
      link(`Step ${row.step}`, ofStep, "u"),
      recordLink(row, place),
      number > 0 && link("← Previous", { ...place, number: number - 1 }, "k"),
      link("Next →", { ...place, number: number + 1 }, "j"),
    ),
    element(
      "div.facts",
      ["reward", "advantage", "loss", "tokens", "source", "place", "seed"].map((name) => fact(name, row[name])),
      row.stopped === false && element("span.tag", "truncated"),
      row.label === false && element("span.tag", "to avoid"),
    ),
    problems(found),
    row.failure && problems([`It failed: ${row.failure}`]),
    element(
      "div.pair.columns",
      element("div", element("section.card", element("h3", "Conversation"), turns), factCard("Parts of the reward", entries(row.scores)), factCard("Notes", entries(row.notes))),
      tokensCard(sequences, place),
    ),
  ];
}

function factCard(title, facts) {
  return facts.length > 0 && element("section.card", element("h3", title), element("div.facts.stacked", facts));
}

/** Return messages as they are, and any other content as one message of this role. */
function messagesOf(value, role) {
  return Array.isArray(value) && value.every((item) => item?.role) ? value : value ? [{ role, content: value }] : [];
}

/** Show a message. `picture` shows an image, given its name. */
function turn(message, kind, picture) {
  const isReply = message.role === "assistant" && kind !== "context";
  const [, inline, rest] = (isReply && asText(message.content ?? "").match(/^(?:\s*<think>)?(.*?)<\/think>\s*(.*)$/s)) || [];
  const reasoning = message.reasoning_content ?? message.reasoning ?? message.thinking ?? inline;
  const parts = Array.isArray(message.content) ? message.content : [{ text: rest ?? message.content ?? "" }];
  return element(
    isReply ? "div.turn.written" : "div.turn",
    element("span.name", asText(message.role), message.name && ` · ${asText(message.name)}`),
    reasoning && element("details.reasoning", { open: "" }, element("summary", "reasoning"), element("p.text", asText(reasoning))),
    parts.map((part) => (part?.type === "image" ? picture(part.image) : part?.text !== "" && element("p.text", asText(part?.text ?? part)))),
    (message.tool_calls ?? []).map((call) => element("p.text.call", `→ ${call.function?.name}(${asText(call.function?.arguments ?? "")})`)),
  );
}

function tokensCard(sequences, place) {
  const more = note("Train with --log-tokens to see each token's entropy, ratio and derivative of the loss.");
  if (!sequences.length) return element("section.card", element("h3", "Tokens"), more);
  const logged = Object.keys(sequences[0].values);
  const names = [...new Set([...Object.keys(TOKEN_VALUES).filter((name) => logged.includes(name)), ...logged])];
  const body = element("div");

  function colourBy(name) {
    const { strength, least = 0, legend } = tokenValue(name);
    const values = sequences.flatMap((sequence) => sequence.values[name] ?? []).filter((value) => value !== null);
    const largest = values.reduce((most, value) => Math.max(most, Math.abs(strength(value)) || 0), least);
    const range = values.length > 0 && `From ${figure(values.reduce((a, b) => Math.min(a, b)))} to ${figure(values.reduce((a, b) => Math.max(a, b)))}. `;
    const sides = sequences.map((sequence, side) => [
      sequences.length === 2 && element("h3", side ? "Rejected" : "Chosen"),
      tokenText(sequence, (index) => (name ? strength(sequence.values[name]?.[index] ?? NaN) / largest : 0)),
    ]);
    fill(body, note("Scored tokens are underlined. ", range, legend), sides, !logged.includes("derivatives") && more);
  }

  function change({ target }) {
    place.colour = target.value;
    history.replaceState(null, "", address(place));
    colourBy(target.value);
  }

  const saysSomething = (name) => sequences.some((sequence) => sequence.values[name]?.some(Boolean));
  const chosen = names.includes(place.colour) ? place.colour : (names.find(saysSomething) ?? names[0]);
  colourBy(chosen);
  const choices = names.map((name) => [name, tokenValue(name).title]);
  return element("section.card", element("div.heading", element("h3", "Tokens"), chosen && field("Colour by", menu("colour", choices, chosen, change))), body);
}

/** Show a sequence. `strength` gives the colour, from -1 to 1, of the scored token of each index. */
function tokenText({ stretches, values }, strength) {
  let count = 0;
  const token = (text) => {
    const index = count++;
    const own = Math.max(Math.min(strength(index) || 0, 1), -1);
    const title = Object.entries(values).map(([name, all]) => `${tokenValue(name).title}: ${figure(all[index])}`).join("\n");
    const style = `background: rgb(${own > 0 ? "47 134 201" : "230 140 0"} / ${0.6 * Math.abs(own)})`;
    return element("span.token", { title, style }, text.replaceAll("\n", "↵\n"));
  };
  const parts = stretches.map(({ kept, context, scored }) => [
    kept !== undefined && element("span.restart", `The next call keeps the first ${figure(kept)} tokens, and goes on with:`),
    element("span.context", context),
    scored.map(token),
  ]);
  return element("p.text.tokens", parts);
}
