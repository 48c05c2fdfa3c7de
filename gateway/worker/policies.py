"""What a worker's filters share, kept in step with the configuration."""

from collections.abc import Mapping

from gateway.base.rates import Buckets
from gateway.config.schema import Config
from gateway.config.settings import Settings
from gateway.filters.endpoints import Directory
from gateway.filters.keys import Keyring
from gateway.filters.mirror import Mirrors
from gateway.proxy.router import Router
from gateway.transport.upstream.request import Upstreams
from gateway.worker.chains import Chains


class Policies:
    def __init__(
        self,
        settings: Settings,
        buckets: Buckets,
        router: Router,
        upstreams: Upstreams,
        directory: Directory,
    ) -> None:
        self._settings = settings
        self._buckets = buckets
        self._router = router
        self._recorder = upstreams.recorder
        self._directory = directory
        self._mirrors = Mirrors(router, upstreams)
        self._config = Config()
        self._keyring = Keyring((), buckets, {})
        self._shares: Mapping[str, float] = {}

    def configure(self, config: Config, places: Mapping[str, int]) -> None:
        """`places` gives each key's place in shared memory. Call `build_routes` afterwards."""
        self._config = config
        self._keyring = Keyring(config.keys, self._buckets, places)
        self.set_shares(self._shares)

    def build_routes(self, refuses_plaintext: bool) -> None:
        """After the configuration or the cluster's options have changed."""
        chains = Chains(
            self._settings,
            self._config,
            self._router.table,
            self._directory,
            self._keyring,
            self._mirrors,
            self._recorder.tracer,
            refuses_plaintext,
        )
        self._directory.identify = self._keyring.identify
        self._router.configure(self._config, chains)

    def set_provider_keys(self, key_sets: Mapping[str, str]) -> None:
        """Each identity provider's JSON Web Key Set, by where it came from."""

    def set_shares(self, shares: Mapping[str, float]) -> None:
        self._shares = shares
        for name, share in shares.items():
            if limit := self._keyring.limits.get(name):
                limit.set_share(share)

    def take_demand(self) -> dict[str, float]:
        """What was asked of each shared limit since the last call."""
        limits = self._keyring.limits
        demand = {name: limit.demand for name, limit in limits.items() if limit.demand}
        for name in demand:
            limits[name].demand = 0
        return demand

    async def close(self) -> None:
        pass
