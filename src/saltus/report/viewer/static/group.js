// One group: its episodes as strips of steps, its graph, and the chosen episode.

function groupView(place) {
  const group = GROUPS[place.group] ?? mostInstructive();
  const firstWon = Math.max(
    group.episodes.findIndex((each) => each.won),
    0,
  );
  const episode = group.episodes[place.episode] ? place.episode : firstWon;
  const steps = stepsOf(group, place.method);
  const explainer = explainingMethod(group, place.method);
  const explaining = stepsOf(group, explainer);
  const explained = explaining.find((step) => step.e === episode && step.t === place.step);
  const scale = colourScale(steps);
  return {
    group,
    episode,
    step: explained?.t,
    method: place.method,
    steps,
    scale,
    explainer,
    explaining,
    explained,
  };
}

function strips(view) {
  const { group, scale, explained } = view;
  const peers = new Set(explained ? peersOf(explained, view.explaining).map(({ e, t }) => `${e} ${t}`) : []);
  const byEpisode = groupBy(view.steps, (step) => step.e);

  const cell = ({ e, t, action, advantage }) =>
    html("a", {
      class: [
        "cell",
        peers.has(`${e} ${t}`) && "compared",
        e === view.episode && t === view.step && "chosen",
      ],
      href: linkToStep(group.index, e, t),
      title: `Step ${t + 1}: ${shorten(textOf(action), 120)}\nadvantage ${signed(advantage)}`,
      style: { backgroundColor: scale.colour(advantage, advantage == null ? 0.4 : 1) },
    });

  const name = (e) =>
    html(
      "a",
      { class: "name", href: linkToStep(group.index, e, null) },
      outcomeMark(group.episodes[e]),
      ` ${e + 1}`,
      html("small", {}, `R ${number(group.episodes[e].reward, 2)}`),
    );
  if (group.episodes.some((episode) => episode.fork)) return tree(view, name, cell);

  const strip = (e) =>
    html(
      "div",
      { class: ["strip", e === view.episode && "chosen"] },
      name(e),
      html("div", { class: "cells" }, (byEpisode.get(e) ?? []).map(cell)),
    );

  const wide = highest(group.episodes.map((episode) => episode.actions.length)) > 14;
  const attributes = { class: ["strips", wide && "wide"], "data-scroll": `strips ${group.index}` };
  return html("div", attributes, firstOf([...group.episodes.keys()], 64, strip));
}

function groupTab(place) {
  if (!GROUPS.length) return hint("No episodes were stored.");
  const view = groupView(place);
  const { group } = view;
  const order = taskOrder();
  const neighbour = (offset, text) => {
    const other = order[order.indexOf(group) + offset];
    return other && html("a", { class: "button", href: linkToStep(other.index, null, null) }, text);
  };
  const facts = [group.name, plural(group.episodes.length, "episode")].filter(Boolean).join(" · ");
  return html(
    "div",
    { class: "group" },
    html(
      "section",
      { class: "overview card" },
      html(
        "div",
        { class: "title" },
        html("h3", { title: group.task }, `Task ${shorten(group.task, 60)} `, html("small", {}, facts)),
        !group.spare && [neighbour(-1, "‹ Previous"), neighbour(1, "Next ›")],
      ),
      group.spare && hint("An example from the diagnosis. Its group is not in the sample."),
      strips(view),
      hint(
        view.explained
          ? "A dot marks each step that the chosen one was compared with."
          : "Click a step or an edge to see why it got its credit. Arrow keys move from step to step.",
      ),
      graph(view),
    ),
    conversation(view),
  );
}

// Where an arrow key leads; nowhere at the end of an episode or group.
function stepAfterKey(key, place) {
  const move = { ArrowLeft: [0, -1], ArrowRight: [0, 1], ArrowUp: [-1, 0], ArrowDown: [1, 0] }[key];
  if (!move || !GROUPS.length) return null;
  const view = groupView(place);
  const episode = view.group.episodes[view.episode + move[0]];
  if (!episode || (move[0] && view.step == null)) return null;
  const step = Math.max(0, Math.min((view.step ?? -1) + move[1], episode.actions.length - 1));
  return linkToStep(view.group.index, view.episode + move[0], step);
}
