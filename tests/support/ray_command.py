"""The `ray` command, with more than one node allowed on loopback.

The variable that keeps Ray on loopback also makes `ray start` refuse a second node. This lifts that
one check, and the rest of Ray still sees the variable.
"""

from types import SimpleNamespace

from ray.scripts import scripts

if __name__ == "__main__":
    constants = vars(scripts.ray_constants) | {"ENABLE_RAY_CLUSTER": True}
    scripts.ray_constants = SimpleNamespace(**constants)
    # No test uses Ray Client, whose server costs a second of CPU and takes a fixed port.
    scripts.get_ray_client_dependency_error = lambda: "not wanted"
    scripts.main()
