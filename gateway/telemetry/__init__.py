"""What a worker measures: the recorder, the metrics' names, the access log and spans."""
