from gateway.agent.stats import container_totals


def test_a_containers_cpu_limit_counts_as_its_node(tmp_path):
    assert container_totals(tmp_path) == {}
    (tmp_path / "cpu.stat").write_text("usage_usec 8000000\nnr_periods 50\nnr_throttled 30\n")
    (tmp_path / "cpu.max").write_text("max 100000\n")
    assert container_totals(tmp_path) == {}
    (tmp_path / "cpu.max").write_text("200000 100000\n")
    assert container_totals(tmp_path) == {"limit_used": 4, "throttled": 3}
