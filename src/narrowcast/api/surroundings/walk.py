"""All that a function can reach: its globals and closure, their parts, and the code among them.

The walk errs toward too much. It follows the user's functions wherever they lead. Of a library it
follows the objects, and not the code.
"""

from __future__ import annotations

import array
import importlib.util
import io
import operator
import random
import sys
import weakref
from collections import OrderedDict, defaultdict, deque
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from contextvars import ContextVar
from dataclasses import dataclass
from functools import cache, cached_property, partial
from types import (
    BuiltinFunctionType,
    FunctionType,
    MemberDescriptorType,
    MethodType,
    ModuleType,
    SimpleNamespace,
)
from typing import Any, NamedTuple

import numpy as np

from narrowcast.api.arrays.array import Array
from narrowcast.api.compiling.wrapper import Wrapper
from narrowcast.api.surroundings import objects
from narrowcast.api.surroundings.mentions import Mention, mentions_in
from narrowcast.api.surroundings.objects import ATOMS, CONTAINERS, Parts, classes_of, own_attributes
from narrowcast.api.surroundings.watched import unwatched
from narrowcast.trace.tree import Record

LIBRARY_DEPTH = 4
"""How far the objects of libraries are followed into one another. They soon lead to everything."""

_ONLY_ADD = [(getattr, name) for name in ("append", "appendleft", "extend", "add", "update")]
_READ_ANY_ATTRIBUTE = {"getattr", "hasattr", "vars", "__dict__", "attrgetter", "asdict", "astuple"}
_READ_ANY_GLOBAL = {"globals", "eval", "exec"}
_CONSTRUCTORS = {"__init__", "__new__", "__post_init__"}
_SELDOM_CALLED = {"__repr__", "__str__", "__eq__", "__hash__", "__annotate_func__"}
"""Special methods that would make every attribute count. `mentions` finds the uses of `__eq__`."""
_HOLDERS = (MethodType, property, cached_property, classmethod, staticmethod, SimpleNamespace)
"""Types of libraries that only hold things for the user's code."""
_IGNORED_PACKAGES = ("logging", "threading", "_thread", "unittest", "_io", "narrowcast")
"""What the objects of these keep has no bearing on a result."""

Put = Callable[[Any], object]
_WHOLE = Mention("")
_TYPE = operator.attrgetter("shape", "dtype")
_TYPE_OF_NUMPYS = operator.attrgetter("shape", "strides", "dtype", "flags.writeable")


class Place(NamedTuple):
    """A variable, an attribute or an item, and what it held."""

    get: Callable[[Any, Any], Any]
    holder: Any
    key: Any
    value: Any
    put: Put | None = None
    """How to put something else there, if that can be done."""

    def now(self) -> Any:
        """What it holds now, or the place itself if it is gone."""
        with suppress(LookupError, AttributeError, ValueError):
            return self.get(self.holder, self.key)
        return self


@dataclass
class _Owner:
    """An object that code holds in a variable, so that it may read any attribute that it names."""

    value: Any
    names: set[str]
    listed: list[str]
    """Those that `getattr` may read, until they have been."""
    mentions_read: int = 0


class Walk:
    def __init__(self, function: Any, others: Sequence[Any] = ()) -> None:
        self.places: list[Place] = []
        self.facts: list[tuple[Callable[[Any], Any], Any, Any]] = []
        """A function, an object, and what the one gave for the other."""
        self.description: list[Any] = []
        """Equal for two walks that a function can tell apart only by the values in `arrays`."""
        self.arrays: list[Any] = []
        """The writable ones."""
        self.array_places: list[Place] = []
        """Those of arrays, and of tuples with arrays, where something else can be put."""
        self.tallies: list[Place] = []
        """Those that code only counts in, as in `calls += 1`, so that a result cannot show it."""
        self.fixed: set[int] = set()
        """The `id` of each array that is also where nothing else can be put."""
        self.generators: list[Any] = []
        """What changes by being read: generators of random numbers, and iterators."""
        self.global_names: set[str] = set()
        self.tests_bools_by_identity = False

        home = objects.home_of(function)
        self._is_users: Callable[[Any], bool] = cache(partial(objects.is_users, home=home))
        self._seen: dict[int, tuple[int, Any]] = {}
        self._attributes: dict[Mention, None] = {}
        self._owners: list[_Owner] = []
        self._pending: deque[tuple[Any, bool, int]] = deque()
        for root in (function, *others):
            self._reach(root)
        while self._pending:
            while self._pending:
                self._visit(*self._pending.popleft())
            self._read_attributes()

    def _reach(self, value: Any, depth: int = 0, is_replaceable: bool = False) -> None:
        """Code may read any part of `value`, which lies `depth` objects deep in a library."""
        self._pending.append((value, is_replaceable and not depth, depth))

    def _at(self, place: Place, mention: Mention = _WHOLE, depth: int = 0) -> None:
        """Code reads `place`, and then what `mention` goes on to."""
        value, steps = place.value, mention.steps
        if steps and steps[0] in _ONLY_ADD and isinstance(value, CONTAINERS):
            return
        if mention.is_target and not steps and objects.is_tally(value):
            self.tallies.append(place)
            return
        self.places.append(place)
        if place.put and not depth and objects.holds_array(value):
            self.array_places.append(place)
        if not self._step(value, mention):
            self._reach(value, depth, bool(place.put))

    def _step(self, value: Any, mention: Mention) -> bool:
        """Follow a mention from `value`. Returns whether that is all that it reads there."""
        if not mention.steps or isinstance(value, tuple) or objects.is_array(value):
            return False
        (get, key), *rest = mention.steps
        following = Mention(key, tuple(rest), mention.is_target)
        self.description.append(type(value))
        if get is getattr:
            return self._attribute(value, following)
        if type(value) in (dict, list) and not isinstance(key, slice):
            with suppress(LookupError, TypeError):
                put = partial(value.__setitem__, key)
                self._at(Place(get, value, key, value[key], put), following)
                return True
        return False

    def _entry(self, table: Any, mention: Mention, put: Put | None = None) -> None:
        """A name in a namespace, where it may be missing."""
        self._at(Place(type(table).get, table, mention.name, table.get(mention.name), put), mention)

    def _attribute(self, owner: Any, mention: Mention) -> bool:
        """Returns whether it is plain data. A method or a property may read the rest of `owner`."""
        name, own = mention.name, own_attributes(owner)
        self.description.append(name)
        if isinstance(owner, ModuleType) and objects.package_of(owner) in ("numpy", "narrowcast"):
            if not self._step(found := getattr(owner, name, None), mention):
                self._reach(found)  # Nobody replaces these, so they need no place.
            return True
        definer = next((each for each in classes_of(owner) if name in vars(each)), None)
        member: Any = vars(definer)[name] if definer else None
        is_slot = isinstance(member, MemberDescriptorType) and not isinstance(owner, type)
        put: Put | None
        if is_slot:
            put = partial(member.__set__, owner)
        elif name in own and not hasattr(type(member), "__set__"):
            put = partial(own.__setitem__, name)
        elif definer and not hasattr(type(member), "__get__"):
            put = partial(type.__setattr__, definer, name) if self._is_users(definer) else None
        else:
            for table in (own, *map(vars, filter(self._is_users, classes_of(owner)))):
                self._entry(table, Mention(name))
            is_librarys = definer and not (objects.is_built_in(definer) or self._is_users(definer))
            if is_librarys and self._is_users(type(owner)):
                self._contents(owner, 1)
            return False
        with suppress(AttributeError):  # A slot may be empty.
            self._at(Place(getattr, owner, name, getattr(owner, name), put), mention)
        return True

    def _read_attributes(self) -> None:
        """Of each owner, every attribute that any code has mentioned since the last time."""
        mentioned = list(self._attributes)
        names = self.global_names.union(mention.name for mention in mentioned)
        for owner in self._owners:
            wanted = [x for x in mentioned[owner.mentions_read :] if x.name in owner.names]
            owner.mentions_read = len(mentioned)
            if owner.listed and not names.isdisjoint(_READ_ANY_ATTRIBUTE):
                self._fact(tuple, own_attributes(owner.value))
                wanted += [Mention(name) for name in owner.listed if not name.startswith("__")]
                owner.listed = []
            for mention in wanted:
                self._attribute(owner.value, mention)

    def _fact(self, function: Callable[[Any], Any], value: Any) -> None:
        self.facts.append((function, value, found := function(value)))
        self.description.append(found)

    def _visit(self, value: Any, is_replaceable: bool, depth: int) -> None:
        if unwatched(value) is not value:  # Another trace has put it here.
            value, is_replaceable = unwatched(value), False
        kind = type(value)
        self.description.append(kind)
        if isinstance(value, ATOMS):
            is_float = isinstance(value, float | complex | np.generic)  # -0.0 equals 0.0.
            self.description.append(np.asarray(value).tobytes() if is_float else value)
            if self._is_users(kind):  # It has methods, as the member of an enum may.
                self._reach(kind)
        elif objects.is_array(value):
            self._array(value, is_replaceable)
        elif isinstance(value, tuple):
            self.description.append(len(value))
            for part in value if kind is tuple else (kind, *value):
                self._reach(part, depth, is_replaceable and not own_attributes(value))
        elif not self._is_users(kind) and objects.is_value(value):
            self.description.append(value)
        elif self._is_new(value):
            self._object(value, depth)

    def _is_new(self, value: Any) -> bool:
        """Objects are numbered as they are met, so a description shows which are the same."""
        count = len(self._seen)
        self.description.append(self._seen.setdefault(id(value), (count, value))[0])
        return len(self._seen) > count

    def _array(self, value: Any, is_replaceable: bool) -> None:
        if not is_replaceable:
            self.fixed.add(id(value))
        if not self._is_new(value):
            return
        self.description.append(objects.layout_of(value))
        if not isinstance(value, Array):  # The others can be given a new shape or type in place.
            self._fact(_TYPE_OF_NUMPYS if isinstance(value, np.ndarray) else _TYPE, value)
        if objects.is_writable(value):
            self.arrays.append(value)
        else:
            self.description.append(id(value))
        if isinstance(value, np.ndarray) and value.dtype.hasobject:
            self._reach(value.tolist(), 1)
        if isinstance(value, np.ndarray) and (own := own_attributes(value)):
            self._reach(own, 1)

    def _object(self, value: Any, depth: int) -> None:
        if isinstance(value, list | dict):
            self._items(value, depth)
        if isinstance(value, FunctionType):
            self._function(value)
        elif isinstance(value, type | ModuleType):
            self.description.append(id(value))
            if self._is_users(value) or (isinstance(value, ModuleType) and not depth):
                self._add_owner(value)
        elif self._is_users(type(value)):
            self._add_owner(value)
            if isinstance(value, (deque, set, frozenset, partial, random.Random)):
                self._library_object(value, depth)
        elif isinstance(value, Wrapper):
            for name in sorted(vars(value).keys() & {"function", "_settings", "_rules"}):
                self._attribute(value, Mention(name))
        elif type(value) not in (list, dict, OrderedDict, defaultdict):
            self._library_object(value, depth)

    def _items(self, container: Any, depth: int) -> None:
        base: Any = list if isinstance(container, list) else dict
        self._fact(len if base is list else tuple, container)
        for key, item in list(enumerate(container) if base is list else dict.items(container)):
            put = partial(base.__setitem__, container, key)
            self._at(Place(base.__getitem__, container, key, item, put), depth=depth)
            if not isinstance(key, ATOMS):
                self._reach(key, depth)

    def _add_owner(self, value: Any) -> None:
        classes = [each for each in classes_of(value) if not objects.is_built_in(each)]
        users = list(filter(self._is_users, classes))
        own = [name for name in own_attributes(value) if isinstance(name, str)]
        names = {*own, *(name for each in classes for name in vars(each))} - {"__dict__"}
        is_librarys = isinstance(value, ModuleType) and not self._is_users(value)
        listed = [*own, *(name for each in users for name in vars(each))]
        self._owners.append(_Owner(value, names, [] if is_librarys else listed))
        unused = _SELDOM_CALLED if isinstance(value, type) else _SELDOM_CALLED | _CONSTRUCTORS
        for each in classes:  # Python calls special methods without a mention.
            special = (x for x, member in vars(each).items() if isinstance(member, FunctionType))
            for name in (x for x in special if x.startswith("__") and x not in unused):
                if each in users or name in ("__getattr__", "__getitem__"):
                    self._attribute(value, Mention(name))

    def _function(self, function: FunctionType) -> None:
        code, is_users = function.__code__, self._is_users(function)
        self.description.append(id(code))
        cells = dict(zip(code.co_freevars, function.__closure__ or (), strict=True))
        # A library's function may be a decorator's wrapper, around the user's.
        mentioned = mentions_in(code).cells if is_users else map(Mention, cells)
        for mention in (x for x in dict.fromkeys(mentioned) if x.name in cells):
            with suppress(ValueError):  # A cell may be empty.
                self._settable(cells[mention.name], "cell_contents", mention, int(not is_users))
        if is_users:
            self.places.append(Place(getattr, function, "__code__", code))
            self._globals(function)
            self.tests_bools_by_identity |= bool(mentions_in(code).identities)
            self._attributes |= dict.fromkeys(mentions_in(code).attributes)
            for name in ("__defaults__", "__kwdefaults__"):
                if getattr(function, name):
                    self._settable(function, name)
            if vars(function):
                self._add_owner(function)

    def _settable(self, owner: Any, name: str, mention: Mention = _WHOLE, depth: int = 0) -> None:
        put = partial(setattr, owner, name)
        self._at(Place(getattr, owner, name, getattr(owner, name), put), mention, depth)

    def _globals(self, function: FunctionType) -> None:
        found, namespace = mentions_in(function.__code__), function.__globals__
        mentioned, names = list(found.globals), {mention.name for mention in found.globals}
        self.global_names |= names
        if names & _READ_ANY_GLOBAL:
            mentioned += [Mention(name) for name in namespace if not name.startswith("__")]
        for mention in dict.fromkeys(mentioned):
            self._entry(namespace, mention, partial(namespace.__setitem__, mention.name))
        for name in found.imports:
            with suppress(ImportError):
                module = importlib.util.resolve_name(name, namespace.get("__package__"))
                self._entry(sys.modules, Mention(module))
                self._entry(sys.modules, Mention(module.partition(".")[0]))

    def _library_object(self, value: Any, depth: int) -> None:
        module = type(value).__module__
        is_iterator = isinstance(value, Iterator) and not isinstance(value, io.IOBase)
        is_random = isinstance(value, random.Random) or module.startswith("numpy.random")
        if is_random or (is_iterator and not depth):
            self.generators.append(value)
        elif isinstance(value, partial):
            puts = {"func": None, "args": partial(_put_args, value), "keywords": None}
            for name, put in puts.items():
                self._at(Place(getattr, value, name, getattr(value, name), put), depth=depth)
        elif isinstance(value, (*_HOLDERS, Record)):
            self._contents(value, depth)
        elif isinstance(value, BuiltinFunctionType):
            self.description.append(value.__qualname__)
            if (getattr, value.__name__) not in _ONLY_ADD:
                self._reach(value.__self__, depth + 1)
        elif isinstance(value, bytearray | array.array | memoryview):
            self._fact(bytes, value)
        elif isinstance(value, ContextVar):
            self._at(Place(ContextVar.get, value, None, value.get(None)))
        elif isinstance(value, weakref.ref):
            self._reach(value(), depth)
        else:
            self.description.append(id(value))
            is_code = hasattr(type(value), "__globals__")
            if not is_code and module.partition(".")[0] not in _IGNORED_PACKAGES:
                self._contents(value, depth + 1)

    def _contents(self, value: Any, depth: int) -> None:
        """A library's code may read all of its object."""
        if depth > LIBRARY_DEPTH:
            return
        if type(value).__dictoffset__:
            self._reach(own_attributes(value), depth)
        parts = Parts(value)
        if parts.objects or isinstance(value, CONTAINERS):
            self.facts.append((Parts, value, parts))
        for part in parts.objects:
            self._reach(part, depth)


def _put_args(function: Any, args: tuple[Any, ...]) -> None:
    function.__setstate__((function.func, args, function.keywords, vars(function)))
