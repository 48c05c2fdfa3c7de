"""The processes: a supervisor, its workers, and the bridge that it may run."""
