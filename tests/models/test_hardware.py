import pytest
import torch

from calibserve.models.errors import ModelError
from calibserve.models.hardware import choose_device, usable_threads


@pytest.mark.parametrize(
    ("files", "expected"),
    [
        ({"cpu.max": "50000 100000"}, 1),
        ({"cpu.max": "350000 100000\n"}, 3),
        ({"cpu.max": "max 100000"}, 16),
        ({"cpu/cpu.cfs_quota_us": "200000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 2),
        ({}, 16),
    ],
)
def test_threads_follow_the_containers_quota(tmp_path, monkeypatch, files, expected):
    monkeypatch.setattr(torch, "get_num_threads", lambda: 16)
    monkeypatch.setattr("os.sched_getaffinity", lambda _: range(64), raising=False)
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert usable_threads(tmp_path) == expected


@pytest.mark.parametrize("name", ["gpu", "cuda:99", "cuda:x", "cuda:256", "meta", ""])
def test_a_device_that_is_not_there_is_refused(name):
    with pytest.raises(ModelError, match="device"):
        choose_device(name)


def test_a_driver_that_is_too_old_is_explained(monkeypatch, caplog):
    """The driver's own library counts the GPU, and only opening it fails."""

    def refuse(_):
        raise RuntimeError("The NVIDIA driver on your system is too old (found version 12040).")

    monkeypatch.setattr(torch.cuda, "device_count", lambda: 1)
    monkeypatch.setattr(torch.cuda, "set_device", refuse)
    with pytest.raises(ModelError, match="driver 580.*too old"):
        choose_device("cuda")
    assert choose_device("auto") == torch.device("cpu")
    assert "too old" in caplog.text
