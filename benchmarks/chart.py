"""Draw each contender's speed from the bench's JSON, as one SVG.

python benchmarks/chart.py figures.json [more.json ...] docs/speed.svg
"""

import argparse
import json
from html import escape
from pathlib import Path

COLOURS = {"overbrim": "#3b6fb6", "overbrim-fp8": "#7fa6dc", "fused-ceiling": "#888"}
COLOURS |= {"fsdp2": "#e08a1e", "fsdp2-liger": "#b5651d", "unsloth": "#4a9b5e"}
COLOURS |= {"deepspeed": "#c4506a", "deepspeed-liger": "#93344b"}
BASELINES = {
    "ceiling": "the ceiling",
    "fused-ceiling": "the fused ceiling",
    "unsloth": "Unsloth",
    "peft": "stock peft",
    "pytorch": "plain PyTorch",
    "bitsandbytes": "bitsandbytes",
    "one-sequence": "one sequence",
    "training-only": "training alone",
}
WIDTH, LEFT, LONGEST, ROW, GAP, TOP = 800, 250, 380, 20, 12, 40


def text(x, y, words, style=""):
    return f'<text x="{x:.0f}" y="{y}" {style}>{escape(words)}</text>'


def draw(runs):
    """Each share is of a baseline in the same run, so runs may be drawn together."""
    entries = (entry for run in runs for entry in run["workloads"].items())
    compared = {name: e for name, e in entries if e["settings"]["baseline"] in e["results"]}
    shares = (
        r.get("share_of_baseline", 0) for e in compared.values() for r in e["results"].values()
    )
    unit = LONGEST / max([1, *shares])
    machines = {(run["machine"]["gpu"] or {}).get("name") or run["machine"]["cpu"] for run in runs}
    title = f"Share of the baseline's speed ({', '.join(sorted(machines))})"
    parts, y = [text(12, 22, title, 'font-weight="bold"')], TOP
    for name, entry in compared.items():
        parts.append(text(12, y + 14, name, 'font-weight="bold"'))
        baseline = BASELINES[entry["settings"]["baseline"]]
        others = entry["results"].keys() - {entry["settings"]["baseline"]}
        for contender in (each for each in COLOURS if each in others):
            result = entry["results"][contender]
            share = result.get("share_of_baseline", 0) * (result["status"] == "ok")
            missing = "no baseline" if result["status"] == "ok" else result["status"]
            label = f"{share:.2f} x {baseline}" if share else missing
            parts += [
                text(LEFT - 8, y + 14, contender, 'text-anchor="end"'),
                f'<rect x="{LEFT}" y="{y + 2}" width="{unit:.0f}" height="16" fill="#eee"/>',
                f'<rect x="{LEFT}" y="{y + 2}" width="{share * unit:.0f}" height="16" '
                f'fill="{COLOURS[contender]}"/>',
                text(LEFT + LONGEST + 8, y + 14, label),
            ]
            y += ROW
        y += GAP
    return (
        f'<svg xmlns="http://www.w3.org/2000/svg" viewBox="0 0 {WIDTH} {y}" role="img" '
        f'font-family="sans-serif" font-size="13">'
        f'<rect width="{WIDTH}" height="{y}" fill="#fff"/>\n' + "\n".join(parts) + "\n</svg>\n"
    )


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("figures", type=Path, nargs="+")
    parser.add_argument("chart", type=Path)
    options = parser.parse_args()
    if options.chart.suffix != ".svg":  # Or a forgotten name would overwrite the last figures.
        parser.error(f"The last name is the chart's, and must end in .svg: {options.chart}")
    runs = [json.loads(path.read_text()) for path in options.figures]
    options.chart.write_text(draw(runs), encoding="utf-8")
