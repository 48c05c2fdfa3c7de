"""Replays the seeds, and each input with which the fuzzer has found a fault. Needs no atheris."""

from pathlib import Path

import pytest

from tests.fuzz import targets

FINDINGS = sorted(Path(__file__).with_name("findings").iterdir())


@pytest.mark.parametrize("target", targets.SEEDS)
def test_seeds(target):
    for seed in targets.SEEDS[target]:
        target(seed)


@pytest.mark.parametrize("path", FINDINGS, ids=lambda path: path.name[:40])
def test_findings(path):
    getattr(targets, path.name.partition("-")[0])(path.read_bytes())
