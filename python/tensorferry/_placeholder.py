"""Inert stand-ins for the classes and objects of a file that are not trusted.

A placeholder pickles as a call of `inert_global` or `inert_call`, so copies work. When saving, the engine
recognises these two names and writes the original global or call in their place.
"""

from collections.abc import Callable, Iterable, Iterator
from typing import Any, SupportsIndex


class Placeholder:
    """Stands in for a saved object whose class was not imported, and holds what the file says about it.

    `ferry.load` makes these when it is given `unknown="placeholder"`, and `ferry.save` writes them back as
    the original class. The attributes and items can be read and changed like the real object's. As with a
    named tuple, the placeholder's own fields start with an underscore so as not to hide those.
    """

    __module__ = "tensorferry"
    __slots__ = ("__weakref__", "_args", "_items", "_name", "_pairs", "_reduce", "_state")

    _name: str
    """This is the full name of the object's class."""
    _args: tuple[Any, ...]
    """These are the arguments that would have built the object."""
    _state: Any
    """This is the state that would have been restored afterwards, which is usually a dict of attributes."""
    _items: list[Any]
    _pairs: dict[Any, Any]
    _reduce: Callable[["Placeholder"], tuple[Any, ...]]

    def _attributes(self) -> list[dict[Any, Any]]:
        """Returns the saved `__dict__` and slots, and a module's parameter, buffer and submodule dicts."""
        parts = self._state if isinstance(self._state, tuple) and len(self._state) == 2 else (self._state,)
        own = [part for part in parts if isinstance(part, dict)]
        registered = [part.get(name) for part in own for name in ("_parameters", "_buffers", "_modules")]
        return own + [part for part in registered if isinstance(part, dict)]

    def _holder(self, name: str) -> dict[Any, Any]:
        # Python's protocols look special names up on instances too, and a file must not be able to supply
        # them.
        if name in self.__slots__ or (name.startswith("__") and name.endswith("__")):
            raise AttributeError(f"a placeholder has no attribute {name!r}")
        for attributes in self._attributes():
            if name in attributes:
                return attributes
        raise AttributeError(
            f"The placeholder for {repr(self._name)[1:-1]} has no attribute {name!r}.\n"
            "  It has the saved data but no methods. For those, allow the class with "
            "torch.serialization.add_safe_globals."
        )

    def __getattr__(self, name: str) -> Any:
        return self._holder(name)[name]

    def __setattr__(self, name: str, value: Any) -> None:
        if name in self.__slots__:
            object.__setattr__(self, name, value)
        else:
            self._holder(name)[name] = value

    def __delattr__(self, name: str) -> None:
        del self._holder(name)[name]

    def __dir__(self) -> list[str]:
        return [
            "_args",
            "_name",
            "_state",
            *(name for part in self._attributes() for name in part if isinstance(name, str)),
        ]

    def _contents(self) -> Any:
        return self._pairs or self._items or self._args

    def __getitem__(self, key: Any) -> Any:
        """Returns an item of the saved object. If that has no items, it returns one of `_args`."""
        return self._contents()[key]

    def __setitem__(self, key: Any, value: Any) -> None:
        """Changes an item of the saved object."""
        contents: Any = self._items if self._items and isinstance(key, int | slice) else self._pairs
        contents[key] = value

    def __len__(self) -> int:
        """Returns the number of the saved object's items. If it has none, it counts `_args`."""
        return len(self._contents())

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        """Iterates over the saved object's keys or items. If it has none, it iterates over `_args`."""
        yield from self._contents()

    def __repr__(self) -> str:
        names = [name for part in self._attributes() for name in part]
        shown = [repr(name) for name in [*self._pairs, *names][:8] if isinstance(name, str | int)]
        return f"<Placeholder for {repr(self._name)[1:-1]}{': ' if shown else ''}{', '.join(shown)}>"

    # The unpickler calls these methods to restore an object's items and state.

    def append(self, item: Any) -> None:
        """Adds an item at the end, for an object that was a kind of list."""
        self._items.append(item)

    def extend(self, items: Iterable[Any]) -> None:
        """Adds several items at the end, for an object that was a kind of list."""
        self._items.extend(items)

    def __setstate__(self, state: Any) -> None:
        self._state = state

    def __reduce_ex__(self, protocol: SupportsIndex) -> tuple[Any, ...]:
        return self._reduce(self)


def make(name: str, args: tuple[Any, ...], reduce: Callable[[Placeholder], tuple[Any, ...]]) -> Placeholder:
    placeholder = Placeholder()
    placeholder._name, placeholder._args, placeholder._reduce = name, args, reduce
    placeholder._state, placeholder._items, placeholder._pairs = None, [], {}
    return placeholder


def name_of(cls: object) -> str:
    if isinstance(cls, Placeholder):
        return cls._name
    return f"{getattr(cls, '__module__', '?')}.{getattr(cls, '__qualname__', '?')}"


def inert_global(module: str, name: str) -> Placeholder:
    return make(f"{module}.{name}", (), lambda _: (inert_global, (module, name)))


def inert_call(
    function: object, args: tuple[Any, ...], kwargs: object, is_newobj: bool, setter: object
) -> Placeholder:
    def reduce(self: Placeholder) -> tuple[Any, ...]:
        call = (function, self._args, kwargs, is_newobj, setter)
        return inert_call, call, self._state, iter(self._items), iter(self._pairs.items())

    return make(name_of(function), args, reduce)
