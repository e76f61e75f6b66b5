"""Start the server: rank 0 listens for requests, and the other ranks repeat its training calls."""

import shlex
import sys
import threading
import time
from contextlib import ExitStack
from pathlib import Path

import transformers

from isograd.config.fields import flag
from isograd.config.options.serve import ServeConfig
from isograd.core.errors import needing_extra, notify
from isograd.core.ranks import Ranks
from isograd.engine.build import Loader
from isograd.engine.memory.retry import explaining_out_of_memory
from isograd.loading.open_model import base_fingerprint, open_model
from isograd.parallel.agreement import facts_of_a_model, facts_of_the_process, require_agreement, require_shared_folder
from isograd.parallel.launch import join_ranks, leaving_alone_on_error
from isograd.parallel.together import failing_together
from isograd.runtime.open_files import raise_open_file_limit
from isograd.server.key_file import TINKER_PREFIX, key_file, read_or_make_key
from isograd.server.shutdown import exit_on_stop_signal

_BACKLOG = 4096
_FOLLOWER_GRACE_SECONDS = 10
# Every rank reads these options. The others, such as the key, concern only rank 0.
_SHARED_OPTIONS = ("model", "alias", "dtype", "micro_batch_tokens", "share_prefixes", "max_models", "max_lora_rank")


@leaving_alone_on_error()
@explaining_out_of_memory()
def main(config: ServeConfig) -> None:
    """Load the model, and serve it until the process is stopped."""
    # There is nothing to save yet. But a container's first process ignores a signal for which it has no handler.
    with exit_on_stop_signal(lambda: True):
        _serve(config)


def _serve(config: ServeConfig) -> None:
    with needing_extra("server"):
        import uvicorn

        from isograd.server.backend.followers import follow
        from isograd.server.backend.shared_model import SharedModel
        from isograd.server.backend.training import TrainingBackend
        from isograd.server.connections import Listener, close_when_crowded
        from isograd.server.routes import create_app
        from isograd.server.service.service import Service
        from isograd.server.store import Store

    transformers.logging.disable_progress_bar()
    ranks = join_ranks(config)
    loader = Loader(config, ranks, may_see_images=lambda: True)
    if ranks.rank > 0:
        with failing_together(ranks):
            _require_ranks_agree(config, ranks)
        backend = TrainingBackend(config, Store(config.state_dir, writes=False), SharedModel(config, loader))
        with exit_on_stop_signal(_wait_for_first_rank):
            follow(backend)
        return
    _notify_of_given_key(config.api_key)
    raise_open_file_limit()
    with ExitStack() as cleanup:
        # All this comes before the model loads, so that a port in use, say, is reported at once.
        with failing_together(ranks):
            listener = cleanup.enter_context(Listener(config.host, config.port))
            sources = [open_model(name) for name in (config.model, config.teacher) if name]
            store = Store(config.state_dir, inputs=[folder for source in sources for folder in source.folders()])
            key = config.api_key or read_or_make_key(key_file(config.state_dir))
            _require_ranks_agree(config, ranks)
        service = Service(config, store, SharedModel(config, loader))
        app = close_when_crowded(create_app(service, key), listener)
        # Only asyncio's own event loop calls `Listener.accept`, which limits the connections.
        settings = uvicorn.Config(app, loop="asyncio", backlog=_BACKLOG, log_level="warning", timeout_keep_alive=75)
        server = uvicorn.Server(settings)
        listener.listen(_BACKLOG)
        threading.Thread(target=server.run, args=([listener],), daemon=True).start()
        threading.Thread(target=service.cleanup.sweep_forever, daemon=True).start()
        with exit_on_stop_signal(service.cleanup.save_before_exit):
            print(_greeting(config, port=listener.getsockname()[1]), file=sys.stderr, flush=True)
            # The model stays on the thread that loaded it: another would bring a second pool of compute threads.
            service.jobs.work_forever()


def _require_ranks_agree(config: ServeConfig, ranks: Ranks) -> None:
    """Raise an error if the ranks differ in their options or models, or do not see the same state folder."""
    if ranks.size == 1:
        return
    facts = facts_of_the_process(config) | {flag(name): getattr(config, name) for name in _SHARED_OPTIONS}
    for role in ("model", "teacher"):
        if name := getattr(config, role):
            facts |= facts_of_a_model(role, base_fingerprint(open_model(name, config.trust_remote_code)))
    require_agreement(ranks, facts)
    require_shared_folder(ranks, Path(config.state_dir, "scratch"), "--state-dir")


def _notify_of_given_key(key: str | None) -> None:
    if key is None:
        return
    if not key.startswith(TINKER_PREFIX):
        notify(f"the Tinker SDK sends only keys that start with {TINKER_PREFIX}")
    if key in sys.argv or f"--api-key={key}" in sys.argv:
        notify("other accounts can read --api-key in the process list. Leave it out, or set ISOGRAD_API_KEY instead")


def _greeting(config: ServeConfig, port: int) -> str:
    """Return the message that says how to connect. It never holds the key, since it often goes to a log."""
    host = f"[{config.host}]" if ":" in config.host else config.host
    url = f"http://{host}:{port}"
    serving = f"Serving {config.model} at {url}"
    if config.api_key:
        return serving
    file = key_file(config.state_dir)
    return (
        f"{serving}\nClients must send the key in {file}. For the Tinker SDK:\n"
        f'  export TINKER_BASE_URL={url} TINKER_API_KEY="$(cat {shlex.quote(str(file))})" TINKER_TELEMETRY=0'
    )


def _wait_for_first_rank() -> bool:
    """Delay a follower's exit, since rank 0 may need it to finish an update. It ends sooner if rank 0 does."""
    time.sleep(_FOLLOWER_GRACE_SECONDS)
    return True
