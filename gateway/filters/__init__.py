"""One policy a file. A route's chain holds only the filters that it is configured for."""
