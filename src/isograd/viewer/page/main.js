// Show the view that the address names, follow live runs, and answer the keyboard.

const SECONDS_BETWEEN_LOOKS = 2;
const KEYS = "c curves · e episodes · / search · [ ] steps · n p pages · j k next and previous · u its step · r its record · t theme";

let runs = [];
let view;
const [navigation, connection, content] = [element("nav"), element("div"), element("main")];

function show() {
  const place = here();
  const run = runs.find((own) => own.name === place.run) ?? runs[0];
  const list = listPlace(run);
  const focused = document.activeElement?.name;
  view = ({ list: listView, row: rowView }[place.view] ?? curvesView)(place.view ? { run: run.name, log: list.log, ...place } : place);
  const tabs = [link("Curves", {}, "c"), link(list.log === "records" ? "Records" : "Episodes", list, "e")];
  tabs[place.view ? 1 : 0].setAttribute("aria-current", "page");
  const names = element("span.name.runs", runs.map((own) => own.name).join(", "));
  fill(navigation, element("strong", "isograd"), tabs, names, element("button", { onclick: switchTheme, "data-key": "t" }, "Light or dark"));
  fill(content, view.nodes);
  if (focused) content.querySelector(`[name="${focused}"]`)?.focus();
  view.refresh();
}

function switchTheme() {
  const style = document.documentElement.style;
  const isDark = style.colorScheme ? style.colorScheme === "dark" : matchMedia("(prefers-color-scheme: dark)").matches;
  style.colorScheme = isDark ? "light" : "dark";
  show();
}

function press(event) {
  if (event.key === "Escape") event.target.blur();
  if (event.ctrlKey || event.metaKey || event.altKey || event.target.matches("input, select")) return;
  const target = [...document.querySelectorAll("[data-key]")].find((node) => node.dataset.key === event.key);
  if (!target) return;
  event.preventDefault();
  if (target.matches("input")) target.focus();
  else target.click();
}

async function follow(version) {
  try {
    const overview = await ask("overview", { version });
    fill(connection);
    if (overview) {
      ({ runs, version } = overview);
      if (view) view.refresh();
      else show();
    }
  } catch (error) {
    fill(connection, problems([error.message]));
  }
  if (!stored) setTimeout(follow, 1000 * SECONDS_BETWEEN_LOOKS, version);
}

document.body.append(navigation, connection, content, element("footer.name", `Keys: ${KEYS}`));
addEventListener("hashchange", () => {
  show();
  scrollTo(0, 0);
});
addEventListener("keydown", press);
follow();
