"""The gateway as a WSGI application: `gunicorn gateway.wsgi:app`. HTTP only."""

from typing import Any, cast

from a2wsgi import ASGIMiddleware

from gateway import asgi

__all__ = ["app"]

app = ASGIMiddleware(cast(Any, asgi.app))
