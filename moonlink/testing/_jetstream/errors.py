"""The server's errors, with its codes and words, and the peer's refusal of what it lacks."""


class ApiError(Exception):
    def __init__(self, code: int, err_code: int, description: str) -> None:
        super().__init__(description)
        self.report = {"code": code, "err_code": err_code, "description": description}


class NotModelled(ApiError):
    """Its code is that of a bad request, so that no client tries again."""

    def __init__(self, what: str) -> None:
        text = f"nats_peer() does not model {what}; use nats_server(jetstream=True)"
        super().__init__(400, 10003, text)


def forbid(condition: object, err_code: int, description: str, code: int = 400) -> None:
    if condition:
        raise ApiError(code, err_code, description)


def forbid_request(condition: object) -> None:
    forbid(condition, 10003, "bad request")


def forbid_config(condition: object, description: str) -> None:
    forbid(condition, 10052, description, 500)
