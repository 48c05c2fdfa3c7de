"""A CatBoost regressor behind gRPC. Needs `pip install catboost`. From the checkout:

    gateway run examples/catboost_grpc/serve.yaml

Then, in another terminal:

    python -m examples.catboost_grpc.client
"""
