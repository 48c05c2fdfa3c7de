"""The policies, as filters. A route's chain holds only the filters that it is configured for."""
