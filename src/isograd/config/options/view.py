"""Declare the options of `isograd view`."""

from collections.abc import Iterator
from typing import Annotated

from pydantic import Field
from typing_extensions import override

from isograd.config.base import Names, Options


class ViewConfig(Options):
    """See the curves and the episodes of runs, in your browser."""

    common_options = "runs port html"
    help_example = """
        isograd view runs/my-run runs/another
        isograd view runs/my-run --html report.html
    """

    runs: Annotated[Names, Field(min_length=1)]
    """Run folders, or a folder of them."""
    port: int | None = Field(None, ge=0, le=65535)
    """The port on 127.0.0.1. Default: any that is free."""
    html: str | None = Field(None, title="FILE")
    """Write one file that needs no server, with the curves and a sample of the episodes."""

    @override
    def mistakes(self) -> Iterator[str]:
        yield from super().mistakes()
        if self.html and self.port is not None:
            yield "html writes a file and starts no server: remove port"
