"""What programs may rely on. After adding to it: python tests/surface.py > tests/data/surface.txt"""

import importlib
import inspect
from types import SimpleNamespace

from isograd.config.commands import COMMANDS
from isograd.config.files import fields_of, flag
from isograd.config.flags import metavar

# Members of public classes that only isograd itself calls. They have no underscore, since other modules do.
INTERNAL = {
    *("merge", "on_cpu", "read", "denominator", "check", "derivative", "outputs", "spoil", "take_row_counts"),
    *("as_filler", "context", "body", "layers", "project", "running", "tensor", "from_first", "gather"),
    *("flags", "log_ratio", "metrics", "weighted", "normalizer", "survivors", "warn_if_blind"),
}


def signature(function):
    found = inspect.signature(function)
    parameters = [parameter.replace(annotation=parameter.empty) for parameter in found.parameters.values()]
    return found.replace(parameters=parameters, return_annotation=found.empty)


def library():
    for name in ("isograd", "isograd.losses", "isograd.audit", "isograd.audit.adapters", "isograd.megatron"):
        module = importlib.import_module(name)
        for public in module.__all__:
            thing, path = getattr(module, public), f"{name}.{public}"
            plain = inspect.ismodule(thing) or (inspect.isclass(thing) and issubclass(thing, Exception))
            yield path if plain else f"{path}{signature(thing)}"
            for owner in inspect.getmro(thing) if inspect.isclass(thing) else ():
                for member in vars(owner).keys() - INTERNAL if owner.__module__.startswith("isograd") else ():
                    value = getattr(thing, member)
                    if not member.startswith("_") and (inspect.isroutine(value) or isinstance(value, property)):
                        yield f"{path}.{member}{signature(value) if callable(value) else ''}"


def flags():
    for command, (kind, _) in COMMANDS.items():
        for name, field in fields_of(kind).items():
            default = "required" if field.is_required() else field.default
            yield " ".join(f"isograd {command} {flag(name)} {metavar(field, repeated=True)} = {default}".split())


def routes():
    from isograd.server.routes import create_app

    for path, methods in create_app(SimpleNamespace(config=None)).openapi()["paths"].items():
        yield from (f"{method.upper()} {path}" for method in methods)


def surface():
    return sorted({*library(), *flags(), *routes()})


if __name__ == "__main__":
    print(*surface(), sep="\n")
