// Advantages run from orange through grey to blue, which all common kinds of colour blindness keep apart.

const WORSE = [204, 85, 0];
const NEUTRAL = [190, 195, 202];
const BETTER = [0, 98, 178];
const RUN_COLOURS = ["#0072b2", "#d55e00", "#009e73", "#cc79a7", "#e69f00", "#56b4e9", "#333333"];

// A scale for one group, whose largest advantage gets the full colour.
function colourScale(steps) {
  const limit = Math.max(highest(steps.map((step) => Math.abs(step.advantage))), 0);
  const strength = (value) => (limit ? Math.min(Math.abs(value) / limit, 1) ** 0.6 : 0);

  function colour(value, opacity = 1) {
    const end = value < 0 ? WORSE : BETTER;
    const mixed = NEUTRAL.map((grey, i) => Math.round(grey + (end[i] - grey) * strength(value)));
    return `rgb(${mixed.join(" ")} / ${opacity})`;
  }

  function badge(value) {
    if (value == null) return html("span", { class: "badge none" }, "no credit");
    const style = { background: colour(value), color: strength(value) > 0.6 ? "white" : "#15191e" };
    return html("span", { class: "badge", style }, signed(value));
  }

  function legend() {
    const stops = [-1, -0.5, -0.15, 0, 0.15, 0.5, 1].map((x) => `${colour(x * limit)} ${50 + 50 * x}%`);
    const ramp = html("i", { style: { background: `linear-gradient(to right, ${stops.join(", ")})` } });
    return (
      limit > 0 && html("span", { class: "ramp" }, "advantage ", signed(-limit, 2), ramp, signed(limit, 2))
    );
  }

  return { colour, badge, legend };
}
