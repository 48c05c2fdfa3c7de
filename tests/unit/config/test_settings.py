import os

import pytest

from gateway.config.settings import default_workers


@pytest.mark.parametrize(
    ("cpus", "files", "workers"),
    [
        (1, {}, 1),
        (6, {}, 3),
        (64, {}, 8),
        (6, {"cpu.max": "max 100000\n"}, 3),
        (64, {"cpu.max": "450000 100000\n"}, 2),
        (64, {"cpu.max": "50000 100000\n"}, 1),
        (2, {"cpu.max": "800000 100000\n"}, 1),
        (64, {"cpu/cpu.cfs_quota_us": "600000\n", "cpu/cpu.cfs_period_us": "100000\n"}, 3),
        (8, {"cpu/cpu.cfs_quota_us": "-1\n", "cpu/cpu.cfs_period_us": "100000\n"}, 4),
    ],
)
def test_one_worker_for_two_cpus_of_the_quota(tmp_path, monkeypatch, cpus, files, workers):
    monkeypatch.setattr(os, "sched_getaffinity", lambda _: range(cpus), raising=False)
    (tmp_path / "cpu").mkdir()
    for name, text in files.items():
        (tmp_path / name).write_text(text)
    assert default_workers(tmp_path) == workers
