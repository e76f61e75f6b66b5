"""What every set of options has in common."""

from collections.abc import Iterator
from typing import Annotated, Any, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, PrivateAttr, model_validator

from isograd.core.errors import require
from isograd.runs.migrate import RunRules

ONE_OR_MORE = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
Names = Annotated[list[str], ONE_OR_MORE]


class Options(BaseModel):
    """A frozen set of options. Each field is a flag, a YAML key and a keyword, and its docstring is their help.

    An option that applies only some of the time defaults to None, so that setting it in vain is an error.
    `resolved` then fills in what None stands for.
    """

    model_config = ConfigDict(
        frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False, defer_build=True
    )
    _filled_in: frozenset[str] = PrivateAttr(frozenset())
    _rules: RunRules = PrivateAttr(RunRules())

    @property
    def rules(self) -> RunRules:
        """Return the rules to train by. A resumed run keeps those of the release in which it began."""
        return self._rules

    def with_rules(self, rules: RunRules) -> Self:
        """Return a copy for resuming a run that has these rules."""
        config = self.model_copy()
        config._rules = rules
        return config

    @classmethod
    def skipped_keys(cls) -> set[str]:
        """Keys that a YAML file may hold for the sake of another command."""
        return set()

    @model_validator(mode="after")
    def _check(self) -> Self:
        mistakes = "\n".join(self.mistakes())
        require(not mistakes, mistakes)
        return self

    def mistakes(self) -> Iterator[str]:
        """What is wrong with several options together. Each is one line, and names them."""
        return iter(())

    def defaults(self) -> dict[str, Any]:
        """What each option stands for if it is left at None, given the other options."""
        return {}

    def resolved(self) -> Self:
        """A copy that holds the values in effect."""
        unset = {name: value for name, value in self.defaults().items() if getattr(self, name) is None}
        config = self.model_copy(update=unset)
        config._filled_in = self._filled_in.union(unset)
        return config

    def is_stated(self, name: str) -> bool:
        """Whether an option that is None or off by default was set by the user."""
        value = getattr(self, name)
        return value is not None and value is not False and name not in self._filled_in

    def stated(self, *names: str) -> dict[str, Any]:
        """Those of these options that the user set."""
        return {name: getattr(self, name) for name in names if self.is_stated(name)}

    def without_defaults(self) -> dict[str, Any]:
        """The options as JSON values, less those that are None or that `resolved` filled in."""
        return self.model_dump(mode="json", exclude_none=True, exclude=set(self._filled_in))

    def only_with(self, condition: object, what: str, *names: str) -> Iterator[str]:
        """A mistake for each of these options that is set, unless `condition` holds, which `what` puts in words."""
        for name in () if condition else self.stated(*names):
            yield f"{name} applies only with {what}: remove it, or add that"
