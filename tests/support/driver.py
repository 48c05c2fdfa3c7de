"""A Ray driver that runs the functions it is sent, so that a test can have several clusters."""

import sys
import traceback
from multiprocessing.connection import Connection

import ray
from ray import cloudpickle
from ray.serve._private import client


def main(address, descriptor):
    connection = Connection(int(descriptor))
    # Serve looks once a second whether a deploy or a deletion has finished.
    client.CLIENT_POLLING_INTERVAL_S = client.CLIENT_CHECK_CREATION_POLLING_INTERVAL_S = 0.1
    ray.init(address=address, namespace="serve", log_to_driver=False)
    while True:
        try:
            message = connection.recv_bytes()
        except EOFError:
            return
        try:
            function, arguments = cloudpickle.loads(message)
            answer = cloudpickle.dumps((function(*arguments), None))
        except Exception:
            answer = cloudpickle.dumps((None, traceback.format_exc()))
        connection.send_bytes(answer)


if __name__ == "__main__":
    main(*sys.argv[1:])
