"""What supervisors, workers and bridges tell each other: messages and the table's records."""
