"""A property whose name a user's subclass may already use for an attribute of its own."""

from collections.abc import Callable
from typing import Generic, Self, TypeVar, overload

OwnerT = TypeVar("OwnerT")
ValueT = TypeVar("ValueT")


class overridable_property(Generic[OwnerT, ValueT]):
    """Having no `__set__`, it gives way to the instance's attribute."""

    def __init__(self, fget: Callable[[OwnerT], ValueT]) -> None:
        self.fget = fget
        self.__doc__ = fget.__doc__

    @overload
    def __get__(self, instance: None, owner: type) -> Self: ...
    @overload
    def __get__(self, instance: OwnerT, owner: type) -> ValueT: ...
    def __get__(self, instance: OwnerT | None, owner: type) -> Self | ValueT:
        return self if instance is None else self.fget(instance)
