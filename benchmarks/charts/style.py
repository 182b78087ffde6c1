"""What the charts share: colours, grouped bars and saving."""

from collections.abc import Sequence
from pathlib import Path

from matplotlib.axes import Axes
from matplotlib.figure import Figure

from benchmarks.markdown import FAILURES
from benchmarks.results import Row

# Colours that differ also for colour-blind readers (Okabe and Ito).
PROVIDERS = {
    "eager": ("eager", "#999999"),
    "aten": ("ATen, fused", "#CC79A7"),
    "compile": ("torch.compile", "#56B4E9"),
    "liger": ("liger-kernel", "#E69F00"),
    "expert": ("liger-kernel, flash attention, no padding", "#8C510A"),
    "flash": ("flash varlen", "#0072B2"),
    "flex": ("flex attention", "#D55E00"),
    "fla": ("flash-linear-attention", "#F0E442"),
    "ours": ("liger-autopatch", "#007A59"),
    "floor": ("floor", "#222222"),
}


def plain(text: str) -> str:
    """Matplotlib would read text between dollar signs as mathematics."""
    return text.replace("$", r"\$")


def grouped_bars(axes: Axes, groups: dict[str, dict[str, Row]], providers: Sequence[str], number: str) -> None:
    """A group of labelled horizontal bars for each key, one bar for each provider that it has."""
    shown = [[provider for provider in providers if provider in group] for group in groups.values()]
    height = 0.84 / max(1, *map(len, shown))
    for provider in providers:
        rows = {place: group[provider] for place, group in enumerate(groups.values()) if provider in group}
        label, colour = PROVIDERS[provider]
        places = [place + (shown[place].index(provider) - (len(shown[place]) - 1) / 2) * height for place in rows]
        bars = axes.barh(places, [row.value or 0 for row in rows.values()], height, color=colour, label=label)
        labels = [FAILURES.get(row.status) or format(row.value, number) for row in rows.values()]
        axes.bar_label(bars, labels, padding=3, fontsize=8, fontweight="bold" if provider == "ours" else "normal")
    axes.set_yticks(range(len(groups)), map(plain, groups))
    axes.set_ylim(len(groups) - 0.5, -0.5)
    axes.margins(x=0.14)
    axes.tick_params(axis="y", length=0)
    axes.spines[["top", "right"]].set_visible(False)


def save(figure: Figure, title: str, path: Path) -> None:
    handles, labels = figure.axes[0].get_legend_handles_labels()
    figure.legend(handles, labels, loc="outside lower center", ncols=len(labels), frameon=False)
    figure.suptitle(plain(title))
    path.parent.mkdir(parents=True, exist_ok=True)
    figure.savefig(path, dpi=130)
