// The header, the tabs, and drawing the page again whenever the address changes.

const TABS = [
  DATA.runs.length > 0 && { id: "curves", name: "Learning", draw: curvesTab },
  { id: "tasks", name: "Tasks", draw: tasksTab, credited: true },
  { id: "group", name: "Graph", draw: groupTab, credited: true },
  { id: "decisions", name: "Decisions", draw: decisionsTab },
  { id: "diagnosis", name: "Diagnosis", draw: diagnosisTab },
].filter(Boolean);

const tabAt = (place) => TABS.find((tab) => tab.id === place.tab) ?? TABS[0];

function header(place) {
  const item = (name, changes, current, title) =>
    html("a", { href: linkTo(changes), "aria-current": current, title }, name);
  const tabs = TABS.map((tab) => item(tab.name, { tab: tab.id }, tab === tabAt(place)));
  const methods = DATA.methods.map((method, i) =>
    item(method.name, { method: i }, i === place.method, method.summary),
  );
  const size = DATA.shown < DATA.episodes ? `a sample of ${count(DATA.shown)} of ` : "";
  return [
    html("h1", {}, "Saltus ", html("small", {}, size, plural(DATA.episodes, "episode"))),
    html("nav", { class: "tabs" }, tabs),
    tabAt(place).credited &&
      html("nav", { class: "switch", "aria-label": "Estimator" }, html("small", {}, "Credit by"), methods),
  ];
}

// Scrolls a pane, and not the page, only as far as it takes to bring something into view.
function reveal(pane, target) {
  if (!target) return;
  const [outer, inner] = [pane, target].map((element) => element.getBoundingClientRect());
  const margin = 48;
  function needed(before, after) {
    if (before < 0) return before - margin;
    return after > 0 ? Math.min(after + margin, before - margin) : 0;
  }
  pane.scrollBy(
    needed(inner.left - outer.left, inner.right - outer.right),
    needed(inner.top - outer.top, inner.bottom - outer.bottom),
  );
}

// A graph wider than its pane opens with the chosen episode's first step in the middle.
function startOf(pane) {
  const first = pane.querySelector(".edge.first rect")?.getBoundingClientRect();
  return first ? first.left + first.width / 2 - pane.getBoundingClientRect().left - pane.clientWidth / 2 : 0;
}

function draw() {
  const place = currentPlace();
  const panes = () => [...document.querySelectorAll("[data-scroll]")];
  const scrolled = new Map(panes().map((pane) => [pane.dataset.scroll, [pane.scrollLeft, pane.scrollTop]]));
  const notes =
    DATA.notes.length > 0 &&
    html(
      "ul",
      { class: "notes" },
      DATA.notes.map((note) => html("li", {}, note)),
    );
  document.querySelector("header").replaceWith(html("header", {}, header(place)));
  document
    .querySelector("main")
    .replaceWith(html("main", { class: `on-${tabAt(place).id}` }, notes, tabAt(place).draw(place)));
  for (const pane of panes()) {
    pane.scrollTo(...(scrolled.get(pane.dataset.scroll) ?? [startOf(pane), 0]));
    reveal(pane, pane.querySelector(".exchange.chosen, .edge.chosen rect, .strip.chosen"));
  }
}

addEventListener("hashchange", draw);
addEventListener("keydown", (event) => {
  const place = currentPlace();
  if (place.tab !== "group" || event.altKey || event.ctrlKey || event.metaKey || event.shiftKey) return;
  const link = stepAfterKey(event.key, place);
  if (link) {
    event.preventDefault();
    location.replace(link);
  }
});
if (DATA.runs.length) document.title = `${DATA.runs.map((run) => run.name).join(", ")} · Saltus`;
draw();
