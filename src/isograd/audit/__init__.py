"""Find out whether a training step depends on how its batch is cut, and why. See docs/audit.md.

There are two audits. Each recovers the weight that every token got, and compares it with the known ways of averaging.

    main        runs the command `isograd audit`, which starts either audit
    offline/    `audit()` calls a step function on a tiny model. Start reading at `offline.diagnosis`
    live/       `audit_live()` watches the first step of an unedited script. Start reading at `live.verdict`
    schemes     lists the right and wrong ways of averaging a loss, for both audits
    findings    defines the faults and the `Report` that both audits return, which `report` formats
    adapters    offers step functions for other packages' trainers, most of them built on `hf_trainer`
"""

import lazy_loader

# __init__.pyi lists the public names. Each is imported on first use, since a live audit needs no torch of its own.
__getattr__, __dir__, __all__ = lazy_loader.attach_stub(__name__, __file__)
