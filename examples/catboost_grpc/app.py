"""Estimates how long a trip takes. The model is trained at start-up, on made-up trips."""

import numpy as np
from catboost import CatBoostRegressor
from ray import serve

from examples.catboost_grpc.regressor_pb2 import Estimate, Trip


def train() -> CatBoostRegressor:
    random = np.random.default_rng(0)
    trips = random.uniform([1, 0, 0], [30, 24, 10], size=(5000, 3))
    distance_km, hour, rain_mm = trips.T
    rush = np.exp(-((hour - 8) ** 2) / 4) + np.exp(-((hour - 17) ** 2) / 4)
    minutes = 3 + distance_km * (1.5 + rush + 0.05 * rain_mm) + random.normal(size=len(trips))
    model = CatBoostRegressor(
        iterations=200, random_seed=0, thread_count=1, verbose=False, allow_writing_files=False
    )
    return model.fit(trips, minutes)


@serve.deployment
class Regressor:
    def __init__(self) -> None:
        self._model = train()

    async def Predict(self, trip: Trip) -> Estimate:
        # One row takes well under a millisecond, less than handing it to a thread would.
        features = [trip.distance_km, trip.hour, trip.rain_mm]
        return Estimate(minutes=self._model.predict(features, thread_count=1))


app = Regressor.bind()
