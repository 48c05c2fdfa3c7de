"""The model APIs, as filters. `routes.py` says which requests they take."""
