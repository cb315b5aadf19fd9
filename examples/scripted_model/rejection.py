"""How a broken rule is reported."""


class Rejection(Exception):
    """A request that the real provider would not accept. `code` and `param` go into the error's body."""

    def __init__(self, message, status=400, *, code=None, param=None):
        super().__init__(message)
        self.message, self.status, self.code, self.param = message, status, code, param
