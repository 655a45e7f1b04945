"""Bar charts of the figures, as one SVG file."""

import math

from benchmarks.harness import OURS, PEER_SECONDS

PANELS = {
    "ideal time / time taken, 512 slots": "Ideal time / time taken, 512 slots (more is better)",
    "seconds for the documents": "Seconds for 4,000 questions on 200 documents (less is better)",
    "ms of CPU for one more row": "Milliseconds of client CPU for one more row (less is better)",
}


def plot(figures):
    shapes, y = [], 24
    for measured, title in PANELS.items():
        shapes.append(f'<text x="12" y="{y}" font-weight="bold">Simulated: {title}</text>')
        values = {driver: value for driver, value in figures[measured].items() if not math.isnan(value)}
        unfinished = sorted(figures[measured].keys() - values.keys())
        for driver in [*values, *unfinished]:
            y += 22
            shapes.append(f'<text x="160" y="{y}" text-anchor="end">{driver}</text>{bar(driver, values, y)}')
        y += 38
    return "\n".join(
        [
            f'<svg xmlns="http://www.w3.org/2000/svg" width="640" height="{y - 20}" style="font: 13px sans-serif">',
            '<rect width="100%" height="100%" fill="white"/>',
            *shapes,
            "</svg>\n",
        ]
    )


def bar(driver, values, y):
    if driver not in values:
        return f'<text x="170" y="{y}" font-style="italic">not finished in {PEER_SECONDS} s</text>'
    width, colour = 400 * values[driver] / max(values.values()), "#2f7ed8" if driver == OURS else "#b0b7c0"
    return (
        f'<rect x="170" y="{y - 13}" width="{width:.1f}" height="17" fill="{colour}"/>'
        f'<text x="{176 + width:.1f}" y="{y}">{values[driver]:.3g}</text>'
    )
