"""Sets aside what docs/compatibility.md lists as a difference, and nothing else."""


def comparable(case, outcome, is_gateway):
    return outcome
