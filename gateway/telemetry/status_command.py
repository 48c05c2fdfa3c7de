"""`gateway status`."""


def show(host: str, port: int, as_json: bool) -> None:
    raise NotImplementedError
