"""A plug-in that tells the application which tenant is calling, and keeps suspended tenants out."""

from gateway.plugin import Plugin, Request, Response


class Tenants(Plugin):
    def __init__(self, members: dict[str, list[str]], suspended: list[str] | None = None) -> None:
        self._tenant_of = {caller: name for name, callers in members.items() for caller in callers}
        self._suspended = set(suspended or ())

    def on_request(self, request: Request) -> Response | None:
        tenant = self._tenant_of.get(request.caller or "")
        if tenant is None:
            return Response(403, "You belong to no tenant.")
        request.log["tenant"] = tenant
        if tenant in self._suspended:
            request.counts["suspended"] += 1
            return Response(402, f"The account of {tenant} is suspended.")
        request.headers["x-tenant"] = tenant  # replaces any that the client sent
        return None
