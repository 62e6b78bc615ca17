"""The results as Markdown tables and an SVG chart."""

import json
import math
import statistics
from collections.abc import Iterable, Iterator
from dataclasses import asdict, astuple, dataclass, field
from html import escape
from pathlib import Path

from harness import Measured, figure, heading, line

TABLES, CHART = "comparison.md", "comparison.svg"


@dataclass
class Row:
    name: str
    ours: Measured
    other: str
    theirs: Measured
    # The seconds of the peers that were slower.
    others: dict[str, float] = field(default_factory=dict)


@dataclass
class Part:
    title: str
    # What the ratio is.
    about: str
    # For each row, and for the geometric mean.
    target: float
    mean_target: float | None = None
    of: str = "seconds"
    # Whether the ratio is theirs over ours, so that more is better.
    is_speed: bool = False
    rows: list[Row] = field(default_factory=list)

    def ratio(self, row: Row) -> float:
        # What is left of a time after its start-up may be nothing.
        ours, theirs = (max(float(getattr(measured, self.of)), 1e-3) for measured in (row.ours, row.theirs))
        return theirs / ours if self.is_speed else ours / theirs

    def meets(self, ratio: float, target: float) -> bool:
        return ratio >= target if self.is_speed else ratio <= target

    def header(self) -> str:
        return heading("", "s", "CPU s", "MB", "beside", "s", "CPU s", "MB", "ratio")

    def line(self, row: Row) -> str:
        ratio, slower = self.ratio(row), ", ".join(f"{name} {figure(time)} s" for name, time in row.others.items())
        shown = f"{ratio:.2f}" if self.meets(ratio, self.target) else f"**{ratio:.2f}**"
        other = f"{row.other} ({slower})" if slower else row.other
        return line(row.name, *astuple(row.ours), other, *astuple(row.theirs), shown)

    def summary(self) -> str:
        ratios, bound = [self.ratio(row) for row in self.rows], "at least" if self.is_speed else "at most"
        wanted = f" (target: {bound} {self.mean_target:g})" if self.mean_target else ""
        met = sum(self.meets(ratio, self.target) for ratio in ratios)
        mean = statistics.geometric_mean(ratios)
        return f"Geometric mean {mean:.2f}{wanted}; {met} of {len(ratios)} are {bound} {self.target:g}."

    def markdown(self) -> str:
        rows = "\n".join(map(self.line, self.rows))
        return f"### {self.title}\n\n{self.about}.\n{self.summary()}\n\n{self.header()}\n{rows}\n"


# A part, and its rows as they are measured.
Measuring = tuple[Part, Iterable[Row]]


def fill(part: Part, rows: Iterable[Row], saved: Path) -> None:
    """Measures the rows, and prints and saves each as it comes."""
    print(f"\n{part.title}: {part.about}\n\n{part.header()}", flush=True)
    for row in rows:
        part.rows.append(row)
        print(part.line(row), flush=True)
        saved.write_text(json.dumps(asdict(part)))
    if part.rows:
        print(f"\n{part.summary()}")


def load(saved: Path) -> Part:
    part = json.loads(saved.read_text())
    rows = [Row(**row | {side: Measured(**row[side]) for side in ("ours", "theirs")}) for row in part.pop("rows")]
    return Part(**part, rows=rows)


def write(saved: Iterable[Path], folder: Path) -> None:
    parts = [load(path) for path in saved if path.exists()]
    (folder / TABLES).write_text("\n".join([f"![The tables below as a chart]({CHART})\n", *map(Part.markdown, parts)]))
    (folder / CHART).write_text(chart(parts))


OURS, THEIRS, MISSED = "#1765ad", "#a9b0b8", "#b3261e"
COLUMNS = {"wall time, s": 230, "CPU time, s": 420, "peak memory, MB": 610}
WIDTH, BAR, ROW, HEAD = 960, 130, 24, 84


def text(x: float, y: float, words: str, style: str = "") -> str:
    return f'<text x="{x:.0f}" y="{y}" {style}>{escape(words)}</text>'


def panel(part: Part, top: int) -> Iterator[str]:
    """Each pair of bars has a scale of its own."""
    yield text(12, top + 28, part.title.replace("`", ""), 'font-size="15" font-weight="bold"')
    yield text(12, top + 46, f"{part.about}. {part.summary()}")
    yield text(12, top + 72, "■ Tailrace", f'fill="{OURS}"') + text(90, top + 72, "■ beside it", 'fill="#6b737c"')
    yield "".join(text(x, top + 72, name) for name, x in (COLUMNS | {"ratio": 800, "beside": 860}).items())
    for number, row in enumerate(part.rows):
        y, ratio = top + HEAD + number * ROW, part.ratio(row)
        yield text(12, y + 13, row.name) + text(860, y + 13, row.other)
        colour = "" if part.meets(ratio, part.target) else f' fill="{MISSED}"'
        yield text(800, y + 13, f"{ratio:.2f}", f'font-weight="bold"{colour}')
        for x, *pair in zip(COLUMNS.values(), astuple(row.ours), astuple(row.theirs)):
            bars = [bar for bar in zip(pair, (y, y + 10), (OURS, THEIRS)) if not math.isnan(bar[0])]
            for value, bar_top, colour in bars:
                length = max(1, BAR * value / max(1e-3, *(bar[0] for bar in bars)))
                yield f'<rect x="{x}" y="{bar_top}" width="{length:.0f}" height="9" fill="{colour}"/>'
                yield text(x + length + 4, bar_top + 8, figure(value), 'font-size="9"')


def chart(parts: list[Part]) -> str:
    shapes, top = list[str](), 0
    for part in parts:
        shapes += panel(part, top)
        top += HEAD + ROW * len(part.rows)
    size = f'width="{WIDTH}" height="{top + 12}"'
    opening = f'<svg xmlns="http://www.w3.org/2000/svg" {size} font-family="sans-serif" font-size="12" fill="#1c2128">'
    return "\n".join([opening, f'<rect {size} fill="white"/>', *shapes, "</svg>\n"])
