"""`isograd serve`. A request goes through routes, service, jobs and backend, to the engine."""
