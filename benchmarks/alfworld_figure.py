"""Draws docs/alfworld.svg, the README's picture, from the ALFWorld table in benchmarks/README.md."""

from pathlib import Path

ROOT = Path(__file__).parents[1]
PICTURE = ROOT / "docs/alfworld.svg"
PHASES = {
    "Before": ("Untrained", "SmolLM2-135M-Instruct"),
    "After the warm-up": ("After the warm-up", "120 demonstrations"),
    "After SALT": ("After SALT", "3,600 episodes of RL"),
}
"""The label and the caption of each phase, by its name in the table."""
WIDTH, HEIGHT, LEFT, TOP, FULL_BAR, BAR, BAND = 760, 316, 196, 84, 520, 22, 66
STYLE = """<style>
text { font: 13px system-ui, -apple-system, "Segoe UI", Helvetica, Arial, sans-serif; fill: #59636e }
.card { fill: #fff; stroke: #d1d9e0 } line { stroke: #e4e8ec } .strong { fill: #1f2328; font-weight: 600 }
.bar { fill: #c3ccd6 } .last { fill: #0b62d6 } .seed { fill: #1f2328; font-size: 12px } .on { fill: #fff }
@media (prefers-color-scheme: dark) {
  text { fill: #9ea7b3 } .card { fill: #0d1117; stroke: #3d444d } line { stroke: #262c36 }
  .strong, .seed { fill: #f0f6fc } .bar { fill: #444d59 } .last { fill: #1f6feb }
}
</style>"""


def success_rates() -> dict[str, list[tuple[str, float]]]:
    """Read each phase's (seed, success in percent) pairs. A row with no name continues the one above."""
    table = (
        (ROOT / "benchmarks/README.md").read_text("utf-8").partition("\n| Games |")[2].partition("\n\n")[0]
    )
    rates: dict[str, list[tuple[str, float]]] = {}
    phase = ""
    for row in table.splitlines()[1:]:
        name, seed, success = (cell.strip(" *") for cell in row.split("|")[1:4])
        phase = name or phase
        rates.setdefault(phase, []).append((seed, float(success)))
    return rates


def text(x: float, y: float, content: str, attributes: str = "") -> str:
    return f'<text x="{x:g}" y="{y:g}" {attributes}>{content}</text>'


def bars(middle: float, rates: list[tuple[str, float]], is_last: bool) -> list[str]:
    shapes = []
    for i, (seed, success) in enumerate(rates):
        y, width = middle + (i - len(rates) / 2) * (BAR + 2), round(FULL_BAR * success / 100, 1)
        kind = "last" if is_last else "bar"
        shapes.append(f'<rect class="{kind}" x="{LEFT}" y="{y:g}" width="{width}" height="{BAR}" rx="2"/>')
        shapes.append(text(LEFT + width + 8, y + 16, f"{success}%", 'class="strong"'))
        if len(rates) > 1:
            shapes.append(text(LEFT + 8, y + 15, f"seed {seed}", f'class="seed{" on" * is_last}"'))
    return shapes


def picture() -> str:
    bottom = TOP + BAND * len(PHASES)
    shapes = [
        f'<rect class="card" x=".5" y=".5" width="{WIDTH - 1}" height="{HEIGHT - 1}" rx="8"/>',
        text(24, 38, "ALFWorld with a 135M model, on a CPU", 'class="strong" style="font-size: 18px"'),
        text(24, 60, "Success on 274 test games. 95% intervals are about ±5.5, and ±4 after SALT."),
    ]
    for percent in range(0, 101, 25):
        x = LEFT + FULL_BAR * percent / 100
        if percent in (0, 50, 100):
            shapes.append(f'<line x1="{x:g}" x2="{x:g}" y1="{TOP}" y2="{bottom}"/>')
        shapes.append(text(x, bottom + 18, f"{percent}%", 'text-anchor="middle"'))
    for i, (phase, rates) in enumerate(success_rates().items()):
        middle = TOP + BAND * (i + 0.5)
        label, caption = PHASES[phase]
        shapes += [text(24, middle - 4, label, 'class="strong"'), text(24, middle + 14, caption)]
        shapes += bars(middle, rates, is_last=i == len(PHASES) - 1)
    size = f'width="{WIDTH}" height="{HEIGHT}" viewBox="0 0 {WIDTH} {HEIGHT}"'
    return "\n".join([f'<svg xmlns="http://www.w3.org/2000/svg" {size}>', STYLE, *shapes, "</svg>\n"])


if __name__ == "__main__":
    PICTURE.write_text(picture(), encoding="utf-8")
