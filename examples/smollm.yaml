models:
  - id: smollm
    app: default
    server: SmolLM
