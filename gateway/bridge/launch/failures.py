"""Shows why an application did not deploy."""

import logging
import sys

from ray import serve

from gateway.base import logs

logger = logging.getLogger(__name__)


def show_failure(app_name: str, summary: str) -> None:
    """A deployment's status holds its constructor's traceback."""
    overview = serve.status().applications.get(app_name)
    deployments = overview.deployments.values() if overview else ()
    logger.error("%s failed to deploy:", app_name)
    logs.flush()
    for text in filter(None, [summary, *(deployment.message for deployment in deployments)]):
        print(text.rstrip(), file=sys.stderr)


def any_application_can_run() -> bool:
    return any(app.status != "DEPLOY_FAILED" for app in serve.status().applications.values())
