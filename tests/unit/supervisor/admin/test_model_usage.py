from gateway.control.messages import Measurements
from gateway.supervisor.admin.traffic import Recent
from gateway.telemetry.metrics import CALLER_REQUESTS, CALLER_TOKENS


def test_callers_are_ranked_by_tokens_and_forgotten_with_the_window():
    now = [0.0]
    usage = Recent(lambda: now[0])
    counts = [(CALLER_REQUESTS.name, ("app", "m", "chatty", "200"), 100)]
    counts += [(CALLER_TOKENS.name, ("app", "m", f"c{n}", "output"), 10 * n) for n in range(1, 12)]
    counts += [(CALLER_TOKENS.name, ("app", "m", "c2", "cached"), 1000)]
    usage.add(Measurements(counts))
    now[0] = 10
    summary = usage.model_usage()
    assert [c["name"] for c in summary["top_callers"]] == [f"c{n}" for n in range(11, 1, -1)]
    [model] = summary["models"]
    assert (model["requests_per_second"], model["output_tokens_per_second"]) == (10, 66)
    assert model["first_token_p50_ms"] is None
    now[0] = 11
    assert usage.model_usage() == {"models": [], "top_callers": []}
