from tests.support.watch import application, metric


def test_requests_are_counted(gateway, http):
    for _ in range(3):
        http.get(f"{gateway.url}/probe")
    assert metric(gateway, "ray_serve_num_http_requests_total", application="probe") >= 3
    assert application(gateway, "probe")["via"] == "link"
