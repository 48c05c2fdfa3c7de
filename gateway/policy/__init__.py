"""Optional rules at the front door. None costs anything until it is configured."""
