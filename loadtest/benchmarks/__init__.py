"""One module for each subcommand of `python -m loadtest`. Each has a click command, `main`."""
