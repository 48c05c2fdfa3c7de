"""What a worker's filters share, kept in step with the configuration."""

from collections.abc import Callable, Mapping
from typing import TYPE_CHECKING

from gateway.base.rates import Buckets, Limit
from gateway.config.schema import Config
from gateway.config.settings import Settings
from gateway.control.messages import WantKeys
from gateway.filters.auth.authentication import Authenticator, KeyFetches, Keyring
from gateway.filters.mirror import Mirrors
from gateway.filters.observability import Directory
from gateway.proxy.router import Router
from gateway.telemetry.recorder import Recorder
from gateway.transport.link_request import UpstreamContext
from gateway.worker.chains import Chains, Guards

if TYPE_CHECKING:
    from gateway.filters.auth.jwt import JwtVerifier


class Policies:
    def __init__(
        self,
        settings: Settings,
        buckets: Buckets,
        router: Router,
        upstreams: UpstreamContext,
        recorder: Recorder,
        directory: Directory,
        send: Callable[[WantKeys], None],
    ) -> None:
        self._settings = settings
        self._buckets = buckets
        self._router = router
        self._recorder = recorder
        self._directory = directory
        self._mirrors = Mirrors(router, upstreams, recorder)
        self._guards = Guards(buckets, settings.config)
        self.key_fetches = KeyFetches(send)
        self._authenticator = Authenticator(buckets, self.key_fetches)
        directory.identify = self._authenticator.identify_now
        self._shares: Mapping[str, float] = {}
        self._key_sets: Mapping[str, str] = {}
        self.configure(Config(), {})

    def configure(self, config: Config, places: Mapping[str, int]) -> None:
        """`places` gives each key's place in shared memory. Call `build_routes` afterwards."""
        self._config = config
        self._keyring = Keyring(config.keys, self._buckets, places)
        self._verifier: JwtVerifier | None = None
        if config.jwt:
            # Imported late: most gateways have no use for a JOSE library.
            from gateway.filters.auth import jwt

            self._verifier = jwt.JwtVerifier(config.jwt, self._buckets, self._keyring.names)
            self._verifier.set_keys(self._key_sets)
        self._authenticator.configure(self._keyring, self._verifier)
        self._guards.configure(config)
        self.set_shares(self._shares)

    def build_routes(self, refuses_plaintext: bool) -> None:
        """After the configuration or the cluster's options have changed."""
        chains = Chains(
            self._settings,
            self._config,
            self._router.table,
            self._directory,
            self._authenticator,
            self._guards,
            self._mirrors,
            self._recorder.tracer,
            refuses_plaintext,
        )
        self._router.configure(self._config, chains)

    def set_provider_keys(self, key_sets: Mapping[str, str]) -> None:
        """Each identity provider's JSON Web Key Set, by where it came from."""
        if key_sets != self._key_sets:
            # A copy, because under ASGI this is the very dictionary that the next fetch changes.
            self._key_sets = dict(key_sets)
            if self._verifier is not None:
                self._verifier.set_keys(key_sets)
                self._authenticator.forget()

    def set_shares(self, shares: Mapping[str, float]) -> None:
        ended, self._shares = self._shares.keys() - shares.keys(), shares
        for name, share in shares.items():
            if limit := self._keyring.limits.get(name):
                limit.set_share(share)
        if self._verifier is not None:
            self._verifier.shares = shares
            # The limit of a token's caller is shared only while that caller is busy.
            for name in (*shares, *ended):
                if limit := self._verifier.limits.get(name):
                    limit.set_share(shares.get(name, 1.0))

    def take_demand(self) -> dict[str, float]:
        """What was asked of each shared limit since the last call."""
        demand = _take_demand(self._keyring.limits)
        return demand | _take_demand(self._verifier.limits) if self._verifier else demand

    async def close(self) -> None:
        await self._guards.close()


def _take_demand(limits: Mapping[str, Limit]) -> dict[str, float]:
    demand = {}
    for name, limit in limits.items():
        if limit.demand:
            demand[name], limit.demand = limit.demand, 0
    return demand
