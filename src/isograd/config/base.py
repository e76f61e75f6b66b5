"""Define the base class of every set of options."""

from collections.abc import Iterator
from typing import Annotated, Any, ClassVar, Self

from pydantic import BaseModel, BeforeValidator, ConfigDict, PrivateAttr, model_validator

from isograd.core.errors import require
from isograd.runs.migrate import RunRules

ONE_OR_MORE = BeforeValidator(lambda value: [value] if isinstance(value, str) else value)
Names = Annotated[list[str], ONE_OR_MORE]
EXAMPLE_MODEL = "HuggingFaceTB/SmolLM2-135M-Instruct"  # small enough to train on a CPU


class Options(BaseModel):
    """Holds a frozen set of options. Each field is a flag, a YAML key and a keyword, and its docstring is their help.

    An option that applies only some of the time defaults to None, so that setting it where it has no effect can be
    an error. `resolved` then fills in the real default. Each new option also needs a place in topics.py.
    """

    model_config = ConfigDict(
        frozen=True, extra="forbid", use_attribute_docstrings=True, allow_inf_nan=False, defer_build=True
    )
    help_example: ClassVar[str] = ""  # the shell lines that open the command's help
    common_options: ClassVar[str] = ""  # the names that its help lists first, with spaces between them
    rejected_options: ClassVar[tuple[str, ...]] = ()  # inherited options that are an error here, and so get no help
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
        """Return the keys of a YAML file that are meant for another command, and that this one ignores."""
        return set()

    @model_validator(mode="after")
    def _check(self) -> Self:
        mistakes = "\n".join(self.mistakes())
        require(not mistakes, mistakes)
        return self

    def mistakes(self) -> Iterator[str]:
        """Yield a one-line message, which names the options, for each combination of options that is wrong."""
        return iter(())

    def defaults(self) -> dict[str, Any]:
        """Return the real default of each option that is declared as None. It may depend on the other options."""
        return {}

    def resolved(self) -> Self:
        """Return a copy in which `defaults` has filled in the options that were left at None."""
        unset = {name: value for name, value in self.defaults().items() if getattr(self, name) is None}
        config = self.model_copy(update=unset)
        config._filled_in = self._filled_in.union(unset)
        return config

    def is_stated(self, name: str) -> bool:
        """Return whether the user set this option, which must be None or off by default."""
        value = getattr(self, name)
        return value is not None and value is not False and name not in self._filled_in

    def stated(self, *names: str) -> dict[str, Any]:
        """Return the values of the named options that the user set."""
        return {name: getattr(self, name) for name in names if self.is_stated(name)}

    def without_defaults(self) -> dict[str, Any]:
        """Return the options as JSON values, leaving out any that is None or that `resolved` filled in."""
        return self.model_dump(mode="json", exclude_none=True, exclude=set(self._filled_in))

    def only_with(self, condition: object, what: str, *names: str) -> Iterator[str]:
        """Yield a mistake for each named option that is set though `condition`, described by `what`, is false."""
        if not condition:
            for name in self.stated(*names):
                yield f"{name} applies only with {what}: remove it, or add that"
