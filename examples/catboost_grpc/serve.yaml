grpc_options:
  grpc_servicer_functions:
    - examples.catboost_grpc.regressor_pb2_grpc.add_RegressorServicer_to_server

applications:
  - name: catboost
    route_prefix: /catboost
    import_path: examples.catboost_grpc.app:app
    deployments:
      - name: Regressor
        logging_config:
          enable_access_log: false
