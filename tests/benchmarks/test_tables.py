import pytest
from matplotlib.figure import Figure

from benchmarks import plots, results, tables
from benchmarks.charts import style
from benchmarks.charts.headline import draw_headline
from benchmarks.kernel_table import kernel_table
from benchmarks.step_results import loss_disagreements
from benchmarks.step_table import step_table
from tests.benchmarks.rows import kernel_rows, step_rows, table_cells

PEERS = [
    *step_rows("eager", time_ms=200, peak_gib=32, working_gib=25, last_loss=10),
    *step_rows("compile", status="timeout", time_ms=None, peak_gib=None),
    *step_rows("liger", time_ms=150, peak_gib=17, working_gib=10, last_loss=10.01),
    *step_rows("floor", time_ms=80),
]
KERNELS = [
    *kernel_rows("floor", 1),
    *kernel_rows("eager", None, status="oom"),
    *kernel_rows("compile", 4),
    *kernel_rows("liger", 2.5),
    *kernel_rows("ours", 2),
]


def test_the_step_table_gives_measurements_and_ratios():
    measured, compared = table_cells(
        step_table(PEERS + step_rows("ours", time_ms=100, peak_gib=12, working_gib=5)), "llama-1b"
    )
    assert measured == ["200.0 / 32.0", "out of time", "150.0 / 17.0", "100.0 / 12.0", "80.0"]
    assert compared == ["2.00", "-", "1.50", "1.25", "0.50", "0.20", "1.15 x liger, memory 0.80", "yes"]


@pytest.mark.parametrize(
    ("time_ms", "working_gib", "verdict"),
    [(140, 5, "no: speed"), (100, 9, "no: memory"), (140, 9, "no: speed, memory")],
)
def test_a_missed_target_is_named(time_ms, working_gib, verdict):
    text = step_table(PEERS + step_rows("ours", time_ms=time_ms, working_gib=working_gib))
    assert table_cells(text, "llama-1b")[1][-1] == verdict


def test_a_loss_that_differs_from_eagers_is_flagged():
    assert not loss_disagreements(PEERS)
    assert "WRONG LOSS: llama-1b, ours" in step_table(PEERS + step_rows("ours", time_ms=1, last_loss=10.2))


def test_a_job_is_judged_against_its_peer_and_its_limit_on_memory():
    shared = {"run_peak_gib": 30, "working_gib": 9, "idle_share": 0.25}
    rows = step_rows("liger", "padded-lora", time_ms=1000, peak_gib=24, last_loss=10, gradient_norm=2, **shared)
    rows += step_rows("ours", "padded-lora", time_ms=500, peak_gib=24, last_loss=10.5, gradient_norm=3, **shared)
    text = step_table(rows)
    assert table_cells(text, "padded-lora")[1] == [
        *("ours", "500.0", "2.00", "24.0", "30.0", "9.0", "25%", "0.5000", "1.500"),
        *("2.40 x liger, 23.5 GiB", "no: speed, memory"),
    ]
    assert "WRONG LOSS: padded-lora, ours: last_loss is 1.050 of liger's" in text


def test_text_from_the_file_cannot_become_markup():
    assert r"a\|b \<img\>" in step_table(step_rows("eager", workload="a|b <img>", time_ms=1))


def test_the_kernel_table_compares_with_the_floor_and_the_best_peer():
    [cells] = table_cells(kernel_table(KERNELS), "rms_norm 8x8")
    assert cells[1:] == ["out of memory", "4.000 / 0.50", "2.500 / 0.50", "2.000 / 0.50", "2.00", "0.80"]


def test_each_gpu_gets_its_own_tables(tmp_path, capsys):
    results.save(tmp_path / "r.csv", PEERS + step_rows("eager", gpu="Other", time_ms=7, peak_gib=1))
    tables.main(["--csv", str(tmp_path / "r.csv")])
    first, second = capsys.readouterr().out.split("### Other, torch 2.11.0")
    assert table_cells(first, "llama-1b")[0][0] == "200.0 / 32.0"
    assert table_cells(second, "llama-1b") == [["7.0 / 1.0", "-"]]


def test_bars_show_the_values_and_name_the_failures():
    axes = Figure().subplots()
    cells = {row.provider: row for row in PEERS if row.metric == "time_ms"}
    style.grouped_bars(axes, {"llama-1b": cells}, ["eager", "compile", "liger"], ".0f")
    assert [bar.get_width() for bar in axes.patches] == [200, 0, 150]
    assert [text.get_text() for text in axes.texts] == ["200", "out of time", "150"]


def test_the_headline_shows_each_jobs_fastest_peer(tmp_path, monkeypatch):
    drawn = []
    monkeypatch.setattr(style, "save", lambda figure, *_: drawn.extend(x.get_text() for x in figure.axes[0].texts))
    rows = PEERS + step_rows("expert", time_ms=160) + step_rows("ours", time_ms=100)
    draw_headline(rows + step_rows("eager", "vlm", time_ms=1200) + step_rows("ours", "vlm", time_ms=300), tmp_path)
    stock, peers, ours = drawn[:2], drawn[2:3], drawn[3:]
    assert (stock, peers) == (["1,200 ms", "200 ms"], ["150 ms, liger-kernel"])
    assert ours == ["300 ms, 4.0 x as fast as stock", "100 ms, 2.0 x as fast as stock"]


def test_plots_are_drawn_for_steps_and_each_kernel(tmp_path):
    results.save(tmp_path / "r.csv", PEERS + KERNELS + step_rows("eager", workload=r"$\nonsense$", time_ms=1))
    options = ["--csv", str(tmp_path / "r.csv"), "--out", str(tmp_path)]
    plots.main(options)
    assert {path.name: path.read_bytes()[1:4] for path in tmp_path.rglob("*.png")} == {
        "steps.png": b"PNG",
        "rms_norm.png": b"PNG",
    }
    with pytest.raises(ValueError, match="no results for 'A100', only for GPU"):
        plots.main([*options, "--gpu", "A100"])
