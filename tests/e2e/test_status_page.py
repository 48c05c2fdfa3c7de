import pytest

from tests.apps.probe import probe
from tests.support.browser import Browser
from tests.support.load import Load
from tests.support.process import eventually

MARKUP = "<img src=x onerror=alert(1)>"


@pytest.mark.ci
@pytest.mark.needs("chromium")
def test_the_page_is_live_escaped_and_self_contained(api, deploy, start_gateway, tmp_path):
    asleep = {"min_replicas": 0, "initial_replicas": 0, "max_replicas": 1}
    deploy({"odd": f"/{MARKUP}"}, odd=probe(name="<i>name", autoscaling_config=asleep))
    gateway = start_gateway(config={"apps": {MARKUP: {}, "api": {"via": "proxy"}}})

    with Browser(tmp_path) as browser:

        def shows(*texts):
            page = browser.evaluate("document.body.innerText")
            assert all(text in page for text in texts), page
            return True

        browser.call("Page.navigate", url=gateway.admin_url)
        eventually(lambda: shows("ready", "/single", "0 requests", "idle application"))
        assert "no replicas" not in browser.evaluate("document.body.innerText")
        browser.evaluate("document.querySelector('summary[data-name=odd]').click()")
        shows("no replicas")
        shows(f"/{MARKUP}", "<i>name", f"The configuration names {MARKUP}")
        shows("Through Serve's proxy, because the configuration says via: proxy.")
        assert browser.evaluate("document.querySelectorAll('img, i').length") == 0

        with Load(f"{gateway.url}/single?sleep=0.1", pause=0) as load:
            eventually(lambda: shows("max_ongoing_requests is 1,", "1 / 1", "open"))
        eventually(lambda: shows(f"{len(load.successes)} requests"))
        line = "document.querySelector('svg path').getBBox()"
        assert browser.evaluate(f"{line}.width") > 1
        assert browser.evaluate(f"{line}.height") > 0

        gateway.write_config({"apps": {"api": {"allow": ["10.0.0.0/8"]}}})
        eventually(lambda: "Reloaded" in gateway.log)
        gateway.write_config({"limits": {"max_grpc_message": "1MB"}})
        eventually(lambda: shows("waits for a restart", "allow of the application api"))

        # A breach of the page's own content security policy would be logged.
        assert browser.heard("Log.entryAdded") == []
        assert browser.heard("Runtime.exceptionThrown") == []
        urls = {sent["request"]["url"] for sent in browser.heard("Network.requestWillBeSent")}
        assert urls - {"data:,"} == {f"{gateway.admin_url}/", f"{gateway.admin_url}/status"}

        gateway.stop()
        eventually(lambda: shows("no answer"))
