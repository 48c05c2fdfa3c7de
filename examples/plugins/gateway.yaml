keys:
  - {name: ada, secret_env: ADA_KEY}
  - {name: bob, secret_env: BOB_KEY}

apps:
  "*":
    filters:
      - use: tenants:Tenants
        with:
          members: {acme: [ada], initech: [bob]}
          suspended: [initech]
