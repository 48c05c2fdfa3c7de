"""Every private name of Ray and every difference between its versions, as operations."""
