"""What `jit` and the transformations return: an object that stands in for the user's function.

It pickles as a function would: by name if it can be imported, and otherwise by value.
"""

import functools
import operator
import sys
from abc import ABC, abstractmethod
from collections.abc import Callable
from contextlib import suppress
from typing import Any, cast

Function = Callable[..., Any]


class Wrapper:
    """Takes the name, the docstring and the signature of `function`."""

    __qualname__: str

    def __init__(self, function: Function) -> None:
        names = ("__module__", "__name__", "__qualname__", "__doc__")
        functools.update_wrapper(cast(Function, self), function, assigned=names, updated=())
        self.function = function

    def __reduce__(self) -> str | tuple[Any, ...]:
        if not self._is_global():
            return object.__new__, (type(self),), vars(self)
        if self.__module__ == "__main__":
            return object.__new__, (type(self),), self._state_by_name
        return self.__qualname__

    def __setstate__(self, state: Any) -> None:
        vars(self).update(state() if callable(state) else state)

    def _is_global(self) -> bool:
        """Whether it took its function's place in a module, as a decorator does."""
        with suppress(AttributeError, KeyError):
            return operator.attrgetter(self.__qualname__)(sys.modules[self.__module__]) is self
        return False

    @functools.cached_property
    def _state_by_name(self) -> Function:
        """A plain function, so that each pickler treats it as it does the others of a script.

        A process pool runs the script again, and `pickle` sends it a name. A cluster has never
        seen the script, and cloudpickle sends it the code.
        """
        state = vars(self)

        def give() -> dict[str, Any]:
            return state

        give.__module__, give.__qualname__ = "__main__", f"{self.__qualname__}._state_by_name"
        return give


class Method(Wrapper, ABC):
    """As an attribute of a class, it gets the instance as its first argument."""

    def __get__(self, instance: object, owner: type | None = None) -> Any:
        return self if instance is None else functools.partial(self, instance)

    @abstractmethod
    def __call__(self, /, *args: Any, **kwargs: Any) -> Any: ...


class Transformed(Method):
    """Calls `transformation(function, *settings, args, kwargs)`."""

    def __init__(self, function: Function, transformation: Function, *settings: Any) -> None:
        super().__init__(function)
        self._transformation, self._settings = transformation, settings

    def __call__(self, /, *args: Any, **kwargs: Any) -> Any:
        return self._transformation(self.function, *self._settings, args, kwargs)
