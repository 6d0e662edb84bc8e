"""`Unavailable`: an output that was not computed."""

from typing import NoReturn

from hf_attn.errors import UnsupportedError


class Unavailable:
    """Stands where a tensor would be in a model's output, and tells whoever uses it why."""

    def __init__(self, reason: str) -> None:
        self.reason = reason

    def __getattr__(self, name: str) -> NoReturn:
        raise AttributeError(vars(self).get("reason", name))

    def _refuse(self, *_: object, **__: object) -> NoReturn:
        raise UnsupportedError(self.reason)

    __getitem__ = __iter__ = __len__ = __array__ = __neg__ = _refuse
    __add__ = __sub__ = __mul__ = __truediv__ = __radd__ = __rsub__ = __rmul__ = _refuse

    @classmethod
    def __torch_function__(
        cls, function: object, types: object, args: tuple[object, ...] = (), kwargs: object = None
    ) -> NoReturn:
        reasons = (argument.reason for argument in args if isinstance(argument, cls))
        raise UnsupportedError(next(reasons, "this output was not computed: print it to see why"))

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        return f"<{self.reason}>"
