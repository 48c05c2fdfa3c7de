"""One request from match to record, and the filter chain. Start at `exchange.py`."""
