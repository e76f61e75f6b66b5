"""List the commands."""

from isograd.config.base import Options
from isograd.config.options.audit import AuditConfig
from isograd.config.options.demo import DemoConfig
from isograd.config.options.inspect import InspectConfig
from isograd.config.options.methods import METHODS
from isograd.config.options.serve import ServeConfig
from isograd.config.options.trained import ChatConfig, EvalConfig, ExportConfig
from isograd.config.options.view import ViewConfig

# Each command has a class of options, and a module whose `main` is called with them.
COMMANDS: dict[str, tuple[type[Options], str]] = {
    **{name: (kind, "train.run") for name, kind in METHODS.items()},
    "eval": (EvalConfig, "commands.eval"),
    "view": (ViewConfig, "viewer.main"),
    "export": (ExportConfig, "commands.export"),
    "chat": (ChatConfig, "commands.chat"),
    "inspect": (InspectConfig, "commands.inspect"),
    "serve": (ServeConfig, "server.main"),
    "audit": (AuditConfig, "audit.main"),
    "demo": (DemoConfig, "demo.main"),
}
