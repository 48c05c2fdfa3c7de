"""The admin port: probes, metrics, the status and its diagnoses."""
