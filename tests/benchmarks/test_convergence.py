import pytest
import torch
from transformers import AutoModelForCausalLM

from benchmarks import convergence, results
from benchmarks.training import corpus
from benchmarks.training.models import make_config
from benchmarks.training.pretraining import collate


def test_the_model_has_over_100m_parameters():
    with torch.device("meta"):
        model = AutoModelForCausalLM.from_config(make_config(convergence.WORKLOAD.shape, 512))
    assert round(model.num_parameters() / 1e6) == 108


def test_distances_are_averaged_over_the_orders():
    stock = [{1: 5.0, 2: 4.0}, {1: 5.1, 2: 4.1}, {1: 5.3, 2: 4.3}]
    patched = [{1: 5.6, 2: 4.0}, stock[1], stock[2]]
    assert convergence.mean_distances(stock, patched) == pytest.approx({"stock": 0, "reordered": 0.2, "patched": 0.1})


def test_smoothing_averages_the_latest_steps():
    curve = convergence.smoothed({step: float(step) for step in range(1, 101)})
    assert (curve[1], curve[3], curve[100]) == (1, 2, 88)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig"])
def test_text_is_read_as_utf_8(tmp_path, encoding):
    (tmp_path / "text").write_text("naïve", encoding=encoding)
    assert corpus.read_text(tmp_path / "text") == "naïve"


def test_bad_files_are_refused_before_any_training(tmp_path):
    (tmp_path / "text").write_bytes(b"ab\xe9")
    with pytest.raises(ValueError, match=r"not UTF-8 text \(byte 2\)"):
        convergence.main(["--tiny", "--text", str(tmp_path / "text")])
    with pytest.raises(ValueError, match="image format"):
        convergence.main(["--tiny", "--plot", str(tmp_path / "curves.txt")])


def test_a_padded_batch_hides_what_follows_each_length():
    batch = collate(torch.tensor([[5, 6, 7], [8, 9, 4]]), lengths=torch.tensor([3, 1]))
    assert {name: value.tolist() for name, value in batch.items()} == {
        "input_ids": [[5, 6, 7], [8, 0, 0]],
        "attention_mask": [[1, 1, 1], [1, 0, 0]],
        "labels": [[5, 6, 7], [8, -100, -100]],
    }


@pytest.mark.slow
def test_a_padded_run_skips_its_padding_and_follows_stock(capsys):
    assert convergence.main(["--tiny", "--padded", "--steps", "4", "--orders", "2"]) == 0
    assert "unpad" in capsys.readouterr().out


def test_the_runs_are_compared_and_drawn(tmp_path):
    options = [
        "--tiny",
        "--steps",
        "3",
        "--orders",
        "2",
        "--csv",
        str(tmp_path / "r.csv"),
        "--plot",
        str(tmp_path / "curves.png"),
    ]
    assert convergence.main(options) == 0
    rows = results.read(tmp_path / "r.csv")
    distances = {row.provider: row.value for row in rows if (row.mode, row.metric) == ("held-out", "distance")}
    assert distances["stock"] == 0 <= distances["patched"] < distances["reordered"]
    assert (tmp_path / "curves.png").read_bytes()[1:4] == b"PNG"
