"""Runs one target under atheris. A finding is saved where test_findings.py replays it."""

import logging
import sys
import tempfile
from pathlib import Path

import atheris

with atheris.instrument_imports(include=["gateway", "yaml", "websockets"]):
    from tests.fuzz.targets import SEEDS

targets = {target.__name__: target for target in SEEDS}
if len(sys.argv) < 2 or sys.argv[1] not in targets:
    sys.exit(f"Usage: python -m tests.fuzz {'|'.join(targets)} [libFuzzer's options]")
name, *options = sys.argv[1:]
logging.disable()
corpus = Path(tempfile.mkdtemp(prefix="fuzz-"))
for number, seed in enumerate(SEEDS[targets[name]]):
    (corpus / str(number)).write_bytes(seed)
findings = Path(__file__).with_name("findings")
defaults = ["-max_total_time=120", "-max_len=4096", f"-artifact_prefix={findings}/{name}-"]
atheris.Setup([sys.argv[0], *defaults, *options, str(corpus)], targets[name])
atheris.Fuzz()
