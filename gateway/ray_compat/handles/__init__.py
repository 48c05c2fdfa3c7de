"""What handle calls on the link need of Serve: its handles, routers, responses and errors."""
