"""Put the server's parts together."""

from isograd.config.options.serve import ServeConfig
from isograd.server.backend.sampling import SamplingBackend
from isograd.server.backend.shared_model import SharedModel
from isograd.server.backend.training import TrainingBackend
from isograd.server.jobs import Jobs
from isograd.server.service.catalog import Catalog
from isograd.server.service.cleanup import Cleanup
from isograd.server.service.sampling import SamplingService
from isograd.server.service.sessions import Sessions
from isograd.server.service.training import TrainingService
from isograd.server.store import Store


class Service:
    """Holds every part of the server that the routes call."""

    def __init__(self, config: ServeConfig, store: Store, shared: SharedModel) -> None:
        self.config, self.store = config, store
        self.max_length = shared.model.max_length
        self.encoder = shared.new_encoder()
        self.sessions = Sessions()
        self.jobs = Jobs(config.max_queue, config.max_results, max_bytes=4 * config.max_body_mib * 2**20)
        backend = TrainingBackend(config, store, shared)
        self.sampling = SamplingService(config, SamplingBackend(config, shared), self.sessions, self.jobs, store)
        self.training = TrainingService(config, backend, self.sessions, self.jobs, self.sampling)
        self.catalog = Catalog(config, backend, store)
        self.cleanup = Cleanup(config, backend, self.sessions, self.jobs, store)
