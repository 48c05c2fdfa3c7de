"""The only Ray driver. It follows Serve's controller, installs agents and publishes the table."""
