"""A plain hop to Serve's proxy: it follows no redirect, retries nothing and keeps no state."""
