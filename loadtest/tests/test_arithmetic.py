"""The benchmarks' parsers and arithmetic, on which every published figure rests."""

from types import SimpleNamespace

import click
import pytest

from loadtest.benchmarks import cost
from loadtest.benchmarks.chaos import Kill, charge
from loadtest.benchmarks.saturation import GAVE_UP, Answer, served_rate
from loadtest.harness import report
from loadtest.harness.clients import MeasurementError, Sample, parse_h2load, parse_wrk, percentile
from loadtest.harness.ratios import Target, judge, judge_all, median_interval
from loadtest.harness.rows import ROWS, targets
from loadtest.harness.turns import take_turns
from tests.support.haproxy import count_sessions
from tests.support.load import Failure

WRK = """Running 3s test @ http://127.0.0.1:8000/plain/noop
  1 threads and 64 connections
Requests/sec:    188.00
{"answers": 564, "wrong": 2, "lost": 1, "first": 100.5, "last": 103.0, "p50": 7360, "p99": 26400}
"""
H2LOAD = """finished in 1.00s, 4.00 req/s, 310B/s
requests: 4 total, 6 started, 4 done, 4 succeeded, 0 failed, 0 errored, 0 timeout
status codes: 4 2xx, 0 3xx, 0 4xx, 0 5xx
traffic: 310B (310) total, 90B (90) headers (space savings 71.20%), 48B (48) data
"""
H2LOAD_LOG = (
    "1000000\t200\t100000\n1000000\t200\t200000\n1100000\t200\t300000\n1200000\t200\t500000\n"
)


def test_wrk_rate_leaves_out_the_first_answer_of_each_connection():
    assert parse_wrk(WRK, 64) == Sample(564, failed=3, rate=200, p50_ms=7.36, p99_ms=26.4)


def test_wrk_without_a_result_is_an_error_that_shows_its_output():
    with pytest.raises(MeasurementError, match="Connection refused"):
        parse_wrk("unable to connect to 127.0.0.1:8000 Connection refused\n", 64)


def test_too_few_answers_give_no_rate():
    with pytest.raises(MeasurementError, match="Only 564 answers"):
        parse_wrk(WRK, 1024)


def test_h2load():
    sample = parse_h2load(H2LOAD, H2LOAD_LOG, concurrency=2, answer_size=12)
    assert sample == Sample(4, failed=0, rate=pytest.approx(4), p50_ms=200, p99_ms=500)


def test_grpc_errors_count_although_their_http_status_is_200():
    output = H2LOAD.replace("48B (48) data", "12B (12) data")
    assert parse_h2load(output, H2LOAD_LOG, 2, 12).failed == 3


@pytest.mark.parametrize(("output", "log"), [("", H2LOAD_LOG), (H2LOAD, "")])
def test_h2load_without_a_result_is_an_error(output, log):
    with pytest.raises(MeasurementError):
        parse_h2load(output, log, 2, 12)


def test_percentile():
    values = list(range(200, 0, -1))
    assert [percentile(values, rank) for rank in (0, 50, 99, 100)] == [1, 100, 198, 200]


def test_haproxy_requests_to_replicas_are_told_from_those_to_the_fallback():
    statistics = (
        "# pxname,svname,stot,bck,\n"
        "http_frontend,FRONTEND,900,,\n"
        "http-plain,replica-a,500,0,\n"
        "http-plain,replica-b,390,0,\n"
        "http-plain,proxy,7,1,\n"
        "http-plain,BACKEND,897,1,\n"
        "grpc_fallback_backend,proxy,3,0,\n\n"
    )
    assert count_sessions(statistics) == (890, 10)


def rounds(*values, failed=0):
    return [Sample(1000, failed, value, value, value) for value in values]


def outcome(ours, theirs, metric="rate", *bounds):
    target = Target("", metric, ("row", "ours"), ("row", "theirs"), *bounds)
    return judge(target, {target.subject: ours, target.peer: theirs})


def test_ratios_are_taken_within_each_round():
    result = outcome(rounds(100, 900, 400), rounds(50, 100, 25))
    assert (result.median, result.lowest, result.highest, result.verdict) == (9, 2, 16, "")


def test_lower_latency_is_better():
    assert outcome(rounds(2), rounds(8), "p50_ms").median == 4


@pytest.mark.parametrize(
    ("rate", "verdict"), [(84, "missed"), (85, "met"), (115, "met"), (116, "missed")]
)
def test_bounds(rate, verdict):
    assert outcome(rounds(rate), rounds(100), "rate", 0.85, 1.15).verdict == verdict


def test_fast_wrong_answers_meet_no_target():
    assert outcome(rounds(900, failed=1), rounds(1), "rate", 2).verdict == "wrong answers"


def test_turns_alternate_and_go_on_without_a_contender_that_cannot_be_measured():
    order = []

    def contender(name):
        def measure(_load, _seconds):
            order.append(name)
            if name == "haproxy" and len(order) > 3:
                raise MeasurementError("not its fast path")
            return rounds(100)[0]

        return SimpleNamespace(warm_up=lambda _load: None, measure=measure)

    contenders = {name: contender(name) for name in ("gateway", "stock", "haproxy")}
    samples, problems = take_turns({"sse": ROWS["sse"]}, contenders, rounds=3, seconds=1)
    assert " ".join(order) == "gateway stock haproxy haproxy stock gateway gateway stock"
    assert {key: len(taken) for (_, key), taken in samples.items()} == {"gateway": 3, "stock": 3}
    with pytest.raises(click.ClickException, match="sse on haproxy: not its fast path"):
        report.require_right_answers(samples, problems)


def test_only_what_ran_is_judged():
    samples = {("noop", "gateway"): rounds(1700), ("noop", "stock"): rounds(100)}
    outcomes = judge_all(list(targets(ROWS)), samples)
    assert report.outcomes_table(outcomes, {"noop": "No-op"}).splitlines()[2:] == [
        "| No-op | Stock proxy | req/s | 17.0 | 17.0 to 17.0 | 40 | missed |"
    ]


@pytest.mark.parametrize(
    ("value", "text"), [(12345.6, "12,346"), (99.96, "100"), (7, "7.00"), (0.1234, "0.123")]
)
def test_numbers(value, text):
    assert report.number(value) == text


def test_a_figure_is_judged_by_its_bound():
    bounds = [{"under": 5}, {"under": 6}, {"at_least": 5}, {"at_least": 6}, {}]
    verdicts = [report.Figure("", 5, "MB", **bound).cells[-1] for bound in bounds]
    assert verdicts == ["missed", "met", "met", "missed", ""]


def test_only_answers_served_within_the_window_count():
    ends = [(200, 0.9), (200, 1), (503, 2), (GAVE_UP, 2), (200, 2.5), (200, 5)]
    assert served_rate([Answer(status, 0, end, b"") for status, end in ends], 1, 5) == 0.5


@pytest.mark.parametrize(
    ("victim", "status", "sent", "failed", "excused"),
    [
        ("replica", 500, 99.9, 100.1, True),
        ("worker", None, 100.2, 100.3, True),
        ("replica", 503, 99.9, 100.1, False),
        ("replica", None, 99.9, 100.1, False),
        ("worker", 200, 99.9, 100.1, False),
        ("bridge", None, 99.9, 100.1, False),
        ("controller", 500, 99.9, 100.1, False),
        ("replica", 500, 99.0, 99.5, False),
        ("replica", 500, 102.0, 102.1, False),
        ("worker", None, 99.9, 120.0, False),
    ],
)
def test_what_a_kill_excuses(victim, status, sent, failed, excused):
    failure = Failure(failed, failed - sent, "", status, "")
    assert charge([failure], [Kill(victim, 100, may_cost=4)]) == ([] if excused else [failure])


def test_a_kill_excuses_no_more_requests_than_its_victim_held():
    kill, failures = Kill("replica", 100, may_cost=4), [Failure(100.1, 0.2, "", 500, "")] * 6
    assert (len(charge(failures, [kill])), len(kill.cost)) == (2, 4)


@pytest.mark.parametrize(
    ("count", "ranks"), [(5, None), (6, (1, 6)), (10, (2, 9)), (30, (10, 21)), (100, (40, 61))]
)
def test_the_interval_of_a_median_has_the_sign_tests_ranks(count, ranks):
    assert median_interval(range(count, 0, -1)) == ranks


def test_costs_are_compared_within_each_round_however_the_machine_drifts():
    starts = [[(11, 10), (22, 20), (44, 40)], [(33, 30), (60, 50), (120, 100)]]
    assert cost.tabulate({("noop", "worker"): starts}, "v1").splitlines()[2] == (
        "| No-op HTTP, 64 connections | worker | 38.5 (24.8 to 56.0) | 35.0 (22.5 to 47.5) "
        "| 1.100 | 1.100 to 1.200 | 1.100, 1.200 |"
    )
