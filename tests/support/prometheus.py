"""A real Prometheus that scrapes gateways and evaluates the shipped alert rules."""

import httpx
import yaml

from tests.support.cluster import free_port
from tests.support.gateways import status_of
from tests.support.process import ROOT, Process

MONITORING = ROOT / "deploy" / "monitoring"


class Prometheus(Process):
    def __init__(self, folder, *gateways):
        targets = [f"127.0.0.1:{gateway.admin_port}" for gateway in gateways]
        config = {
            "global": {"scrape_interval": "2s", "evaluation_interval": "1s"},
            "rule_files": [str(MONITORING / "alerts.yaml")],
            "scrape_configs": [{"job_name": "gateway", "static_configs": [{"targets": targets}]}],
        }
        (folder / "prometheus.yaml").write_text(yaml.safe_dump(config))
        address = f"127.0.0.1:{free_port()}"
        command = [
            *("prometheus", f"--config.file={folder}/prometheus.yaml"),
            *(f"--storage.tsdb.path={folder}/data", f"--web.listen-address={address}"),
        ]
        super().__init__(command, folder / "prometheus.log")
        self._client = httpx.Client(
            base_url=f"http://{address}/api/v1", trust_env=False, timeout=30
        )
        self.wait_for(lambda: status_of(f"http://{address}/-/ready") == 200)

    def get(self, path, **params):
        response = self._client.get(path, params=params)
        if response.is_error:
            raise ValueError(f"{params}: {response.text}")
        return response.json()["data"]

    def query(self, expression):
        """The series that have a number for a value."""
        rows = self.get("query", query=expression)["result"]
        return [row for row in rows if row["value"][1] != "NaN"]
